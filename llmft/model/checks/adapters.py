"""Refuses an adapter that would never train, because the model reads its layer's weight in place of calling it."""

import contextlib

from peft.tuners import lora
from torch import nn

from llmft.config.adapter import KEY
from llmft.model.checks.probe import Probe
from llmft.runtime import ConfigError, listed


def require_adapters_to_run(probe: Probe, length: int) -> None:
    """A layer whose owner does not run either, such as an idle expert's, is no fault."""
    model = probe.model.model
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, lora.Linear)}
    if not layers:
        return
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in layers}
    called: set[nn.Module] = set()
    with contextlib.ExitStack() as hooks:
        for module in {*layers.values(), *owners.values()}:
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        probe.logits([probe.example(length)])
    skipped = {name.rpartition(".")[2] for name in layers if owners[name] in called and layers[name] not in called}
    if skipped:
        raise ConfigError(
            f"{KEY}.target_modules: {type(model).__name__} never calls {listed(sorted(skipped), 'and')}, so an adapter "
            "there would not train; leave that out, or name it in exclude_modules."
        )
