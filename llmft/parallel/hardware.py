"""The settings that `auto` leaves to the hardware."""

from dataclasses import dataclass
from typing import Self

import torch

from llmft.config import Config
from llmft.errors import ConfigError

_MICROBATCH_TOKENS = {"cuda": 16384, "cpu": 2048}
# Whole tiles for the GPU's matrix products.
_ROW_MULTIPLE = {"cuda": 128, "cpu": 1}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    compute_dtype: torch.dtype
    microbatch_tokens: int
    row_multiple: int

    @classmethod
    def resolve(cls, config: Config, device: torch.device) -> Self:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        if config.precision == "amp_bf16" and device.type == "cuda" and not has_bf16:
            raise ConfigError(f"precision: {torch.cuda.get_device_name(device)} has no bf16; use fp32.")
        is_mixed = has_bf16 if config.precision == "auto" else config.precision == "amp_bf16"
        tokens = config.device_train_microbatch_tokens
        return cls(
            device=device,
            compute_dtype=torch.bfloat16 if is_mixed else torch.float32,
            microbatch_tokens=_MICROBATCH_TOKENS[device.type] if tokens == "auto" else tokens,
            row_multiple=_ROW_MULTIPLE[device.type],
        )

    def describe(self, world_size: int) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        precision = "fp32" if self.compute_dtype == torch.float32 else "amp_bf16"
        return f"{world_size} x {name}, {precision}, up to {self.microbatch_tokens:,} tokens a microbatch"
