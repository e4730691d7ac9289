"""AdamW with about two bytes of state a weight, in plain tensors that shard by rows as the weights do."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.adamw import adamw

from llmft.kernels.moments_8bit import BLOCK, Coefficients, Moments, step_in_torch
from llmft.runtime import first_line
from llmft.sharding.tensors import local_part, zeros_beside

# In a shorter row, the scales would take much of what the codes save.
_SHORTEST_ROW = 16

Step = Callable[[torch.Tensor, torch.Tensor, Moments, Coefficients], None]


class AdamW8bit(torch.optim.Optimizer):
    """Takes `torch.optim.AdamW`'s arguments. Biases, norms and matrices with very short rows keep fp32 moments."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ):
        if min(lr, weight_decay) < 0 or eps <= 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("lr and weight_decay must be 0 or more, eps above 0, and betas from 0 to below 1")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight] = _new_state(weight)
                if _is_quantized(weight):
                    self._step_quantized(weight, group)
            self._step_in_fp32([weight for weight in weights if not _is_quantized(weight)], group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would turn the codes into floats.
        super().load_state_dict(state_dict | {"state": {}})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        for number, weight in zip(numbers, weights, strict=True):
            for name, value in state_dict["state"].get(number, {}).items():
                self.state[weight][name] = value.to("cpu" if name == "step" else weight.device)

    def _step_quantized(self, weight: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        state["step"] += 1
        moments = Moments(*(local_part(state[name]) for name in Moments._fields))
        shape = moments.root_codes.shape
        if shape[0]:
            assert weight.grad is not None
            by = Coefficients.of_step(
                int(state["step"]), group["lr"], group["betas"], group["eps"], group["weight_decay"]
            )
            step = fastest_step(moments.root_codes.device)
            step(local_part(weight).view(shape), local_part(weight.grad).contiguous().view(shape), moments, by)

    def _step_in_fp32(self, weights: list[Any], group: dict[str, Any]) -> None:
        adamw(
            [local_part(weight) for weight in weights],
            [local_part(weight.grad) for weight in weights],
            [local_part(self.state[weight]["exp_avg"]) for weight in weights],
            [local_part(self.state[weight]["exp_avg_sq"]) for weight in weights],
            [],
            [self.state[weight]["step"] for weight in weights],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def _is_quantized(weight: torch.Tensor) -> bool:
    """By the whole weight's shape, never a shard's: the state must not depend on the world size."""
    return math.prod(weight.shape[1:]) >= _SHORTEST_ROW


def _new_state(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    state = {"step": torch.zeros((), device="cpu")}
    if _is_quantized(weight):
        return state | _zero_moments(weight)._asdict()
    return state | {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


def _zero_moments(weight: torch.Tensor) -> Moments:
    rows, columns = weight.shape[0], math.prod(weight.shape[1:])
    codes, scales = (rows, columns), (rows, math.ceil(columns / BLOCK))
    return Moments(
        ratio_codes=zeros_beside(weight, codes, torch.int8),
        ratio_scales=zeros_beside(weight, scales, torch.float32),
        root_codes=zeros_beside(weight, codes, torch.uint8),
        root_scales=zeros_beside(weight, scales, torch.float32),
    )


@functools.cache
def fastest_step(device: torch.device) -> Step:
    if device.type != "cuda":
        return step_in_torch
    try:
        from llmft.kernels.moments_8bit_triton import step_in_triton

        weight = torch.zeros(2, 2 * BLOCK, device=device)
        step_in_triton(weight, weight.clone(), _zero_moments(weight), Coefficients.of_step(1, 1, (0.9, 0.9), 1, 0))
    # Triton may be missing, or lack a C compiler, or not know the card.
    except Exception as error:
        warnings.warn(f"adamw_8bit runs without its fast kernel, as Triton failed: {first_line(error)}.", stacklevel=1)
        return step_in_torch
    return step_in_triton
