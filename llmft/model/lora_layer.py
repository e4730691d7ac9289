"""peft's LoRA layer with less traffic. Its products are so thin that only the bytes they move take time."""

from typing import Any

import torch
from peft.tuners import lora
from torch import nn

from llmft.model.adapter import NAME


def fuse_adapters(block: nn.Module) -> None:
    for layer in block.modules():
        if type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B[NAME].bias is None:
            layer.__class__ = FusedLoraLinear


def unfuse_adapters(block: nn.Module) -> None:
    for layer in block.modules():
        if type(layer) is FusedLoraLinear:
            layer.__class__ = lora.Linear  # type: ignore[assignment]


class FusedLoraLinear(lora.Linear):
    """It scales a weight and not the output, and where it can, adds the two products within the larger one."""

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or kwargs or self.disable_adapters or self.merged or self.active_adapters != [NAME]:
            return super().forward(x, *args, **kwargs)
        base, dropout = self.base_layer, self.lora_dropout[NAME]
        down: Any = self.lora_A[NAME].weight
        up: Any = self.lora_B[NAME].weight * self.scaling[NAME]
        if type(base) is not nn.Linear or base.weight.requires_grad or not isinstance(dropout, nn.Identity):
            return base(x) + nn.functional.linear(nn.functional.linear(dropout(x), down), up)
        rows, down, up = (tensor.to(base.weight.dtype) for tensor in (x.reshape(-1, base.in_features), down, up))
        output = _AdaptedProduct.apply(rows, base.weight, down, up).view(*x.shape[:-1], base.out_features)
        return output if base.bias is None else output + base.bias.to(output.dtype)


class _AdaptedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, frozen: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> Any:
        low = rows @ down.T
        ctx.save_for_backward(rows, frozen, down, up, low)
        return _sum_of_products(low, up.T, rows, frozen.T)

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, frozen, down, up, low = ctx.saved_tensors
        d_low = d_output @ up
        return _sum_of_products(d_low, down, d_output, frozen), None, d_low.T @ rows, d_output.T @ low


# An operator of its own, or the compiler would take the sum out of the product again.
@torch.library.custom_op("llmft::sum_of_products", mutates_args=())
def _sum_of_products(low: torch.Tensor, thin: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (low @ thin).addmm_(rows, weight)


@_sum_of_products.register_fake
def _shape(low: torch.Tensor, thin: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1])
