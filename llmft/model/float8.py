"""`amp_fp8`: the blocks' large linear layers multiply in 8 bits while they train. Importing this needs torchao."""

from collections.abc import Iterable

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

from llmft.kernels.float8_product import Float8Product
from llmft.runtime import ConfigError, say

# The card multiplies only such sizes in fp8.
_MULTIPLE = 16
# A narrower layer gains nothing, and may be a router or an adapter, which rounding hurts most.
_NARROWEST = 512


def train_in_float8(blocks: Iterable[nn.Module], device: torch.device) -> None:
    """Before sharding. The weights stay the same objects."""
    config = Float8LinearConfig(emulate=device.type != "cuda")
    layers = [(block, name) for block in blocks for name, layer in block.named_modules() if _gains(name, layer)]
    if not layers:
        raise ConfigError(
            f"precision: amp_fp8 needs plain linear layers whose sides are multiples of {_MULTIPLE} from {_NARROWEST} "
            "up, and the model's blocks have none; use amp_bf16."
        )
    for block, name in layers:
        block.set_submodule(name, _TrainsInFloat8.from_float(block.get_submodule(name), config))
    say(f"fp8: {len(layers)} linear layers")


def _gains(name: str, layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or ".lora_" in name or not name:
        return False
    return all(side >= _NARROWEST and side % _MULTIPLE == 0 for side in layer.weight.shape)


class _TrainsInFloat8(Float8Linear):
    trains_in_float8 = True

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        # Evaluation and generation see the model as it will be exported. An idle expert has no values to scale.
        if not torch.is_grad_enabled() or states.numel() == 0:
            return nn.functional.linear(states, self.weight, self.bias)
        rows = states.reshape(-1, self.in_features).bfloat16()
        if (count := rows.shape[0]) % _MULTIPLE:
            output = self._multiply(nn.functional.pad(rows, (0, 0, 0, -count % _MULTIPLE)))[:count]
        else:
            output = self._multiply(rows)
        return output.view(*states.shape[:-1], self.out_features)

    def _multiply(self, rows: torch.Tensor) -> torch.Tensor:
        # torchao's own product serves uncompiled runs, and the compile check compares ours with it.
        if not torch.compiler.is_compiling():
            return super().forward(rows)
        output = Float8Product.apply(rows, self.weight)
        return output if self.bias is None else output + self.bias.to(output.dtype)
