"""Random weights on the host in seconds. transformers' own initialisation takes minutes for billions of them."""

import torch

import llmft
from llmft.model.build import prepare_model
from llmft.model.loading.weights import empty_model

# A prime, so that no two rows are alike.
_POOL = 16_777_259


def quick_random_model(recipe: llmft.Recipe) -> llmft.CausalLM:
    config, hardware = recipe.config.model, recipe.hardware
    model = empty_model(recipe.architecture, llmft.CausalLM.kind, trust_remote_code=False)
    dtype = torch.float32 if config.peft_config is None else hardware.compute_dtype
    pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0)).mul_(0.02).to(dtype)
    pool = pool.repeat(2 + max(weight.numel() for weight in model.parameters()) // _POOL)
    for number, (name, weight) in enumerate(model.named_parameters()):
        if weight.ndim == 1:
            values = torch.full(weight.shape, 0 if name.endswith("bias") else 1, dtype=dtype)
        else:
            # A view will do: sharding copies each weight.
            values = pool[1024 * number :][: weight.numel()].view(weight.shape)
        torch.utils.swap_tensors(weight, torch.nn.Parameter(values))
    for layer in model.modules():
        # As in trained weights. With scores that nothing scales down, rounding would decide the logits.
        if getattr(layer, "scaling", None) == 1 and (norm := getattr(layer, "k_norm", None)) is not None:
            norm.weight.data.fill_(len(norm.weight) ** -0.5)
    prepare_model(model, config, llmft.CausalLM.kind, dtype, hardware.device)
    return llmft.CausalLM(model)
