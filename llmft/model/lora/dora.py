"""DoRA: each output's weights are scaled to a size that trains. With peft's weights, but that size in fp32."""

from typing import Any

import torch
from peft.tuners import lora
from torch import nn

MAGNITUDE = "lora_magnitude_vector"


class DoraLinear(lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        base: Any = self.base_layer
        output = base(x, *args, **kwargs)
        if self.disable_adapters:
            return output
        [(name, scale)] = self.scaling.items()
        dropped = self.lora_dropout[name](x)
        product = output if dropped is x else base(dropped)
        product = product if base.bias is None else product - base.bias
        factors = self.magnitude / self.sizes()
        change = (factors - 1) * product + factors * scale * self.lora_B[name](self.lora_A[name](dropped))
        return output + change.to(output.dtype)

    @property
    def magnitude(self) -> Any:
        return next(iter(self.lora_magnitude_vector.values())).weight

    @torch.no_grad()
    def sizes(self) -> torch.Tensor:
        """Of each output's weights, with the adapter. As in the paper, no gradient passes through them."""
        [(name, scale)] = self.scaling.items()
        parts: Any = self.base_layer.weight, self.lora_B[name].weight, self.lora_A[name].weight
        weight, up, down = (part.float() for part in parts)
        return ((weight.T if self.fan_in_fan_out else weight) + scale * (up @ down).float()).norm(dim=1)


def start_at_the_bases_sizes(model: nn.Module) -> None:
    """peft has measured them in 16 bits, and before any quantizing."""
    for layer in model.modules():
        if isinstance(layer, DoraLinear) and not layer.magnitude.is_meta and not layer.base_layer.weight.is_meta:  # type: ignore[union-attr]
            layer.magnitude.data = layer.sizes()
