"""The precision that a run computes in, which `auto` leaves to the hardware."""

import importlib.util
from dataclasses import dataclass
from typing import Self

import torch

from llmft.config import Config
from llmft.parallel import ranks
from llmft.runtime import ConfigError, compat

PRECISIONS = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16, "amp_fp8": torch.bfloat16}
# Whole tiles for the GPU's matrix products.
_ROW_MULTIPLE = {"cuda": 128, "cpu": 1}
# The compute capabilities from which a GPU multiplies in these types at speed.
_FP16_FROM, _BF16_FROM, _FP8_FROM = (7, 0), (8, 0), (8, 9)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    row_multiple: int

    @classmethod
    def resolve(cls, config: Config, device: torch.device) -> Self:
        """Every rank must call this. The oldest card decides for all, since the ranks exchange their weights' bytes."""
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        with ranks.together():
            if config.precision == "amp_bf16" and device.type == "cuda" and capability < _BF16_FROM:
                raise ConfigError(f"precision: {torch.cuda.get_device_name(device)} has no bf16; use amp_fp16 or fp32.")
            if config.precision == "amp_fp8":
                _require_fp8(device, capability)
        capability = min(ranks.gather(capability))
        fastest = "amp_bf16" if capability >= _BF16_FROM else "amp_fp16" if capability >= _FP16_FROM else "fp32"
        return cls(device, fastest if config.precision == "auto" else config.precision, _ROW_MULTIPLE[device.type])

    @property
    def compute_dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    def describe(self, world_size: int) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{world_size} x {name}, {self.precision}"


def _require_fp8(device: torch.device, capability: tuple[int, int]) -> None:
    """A CPU emulates it."""
    if device.type == "cuda" and capability < _FP8_FROM:
        raise ConfigError(f"precision: {torch.cuda.get_device_name(device)} has no fp8; use auto.")
    if not compat.RUNS_TORCHAO:
        raise ConfigError(f"precision: amp_fp8 does not run on this torch; {compat.GET_CURRENT_STACK}.")
    if importlib.util.find_spec("torchao") is None:
        raise ConfigError("precision: amp_fp8 needs torchao; run `pip install --no-deps 'torchao>=0.18'`, or use auto.")


def in_compute_dtype(states: torch.Tensor) -> torch.Tensor:
    """For our own operators, which autocast does not know."""
    device_type = states.device.type
    return states.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else states
