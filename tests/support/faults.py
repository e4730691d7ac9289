"""Makes one rank run out of memory at a chosen depth of a pass."""

import contextlib
import functools
import gc

import composer
import torch

from llmft.parallel import ranks
from tests.support.jobs import RecordingRecipe

FORWARD = ["embedding", "first block", "last block", "loss"]
BACKWARD = ["loss backward", "last block backward", "first block backward", "embedding backward"]
BETWEEN = ["before_forward", "after_backward"]
FSDP_BUFFERS = ["gather", "reduction"]


class Faults(composer.Callback):
    """The last rank fails at one of `places` in each step, on every microbatch for which `fails` holds."""

    def __init__(self, places, fails, gathers_once=False):
        self.places, self.fails, self.gathers_once = places, fails, gathers_once
        self.failures, self.microbatches, self.live_bytes = [], [], []
        self._place = None

    def init(self, state, logger):
        inner = state.model.model
        layers = next(module for module in inner.modules() if isinstance(module, torch.nn.ModuleList))
        # Modules within the units, so that FSDP's own hooks have run.
        modules = {
            "embedding": inner.get_input_embeddings(),
            "first block": next(layers[0].children()),
            "last block": next(layers[-1].children()),
            "loss": inner.base_model,
        }
        for place, module in modules.items():
            module.register_forward_hook(functools.partial(self._after_module, place))
        self._break_operator(torch.ops.fsdp, "split_with_sizes_copy", "gather")
        self._break_operator(torch.ops.fsdp, "chunk_cat", "reduction")

    def before_forward(self, state, logger):
        step, self._calls = state.timestamp.batch.value, 0
        is_due = ranks.rank() == ranks.world_size() - 1 and self.fails(self, step, state.batch)
        self._place = self.places[step % len(self.places)] if is_due else None
        self.microbatches.append((step, state.batch["num_examples"], state.batch["num_tokens"]))
        self._reach("before_forward")

    eval_before_forward = before_forward

    def after_backward(self, state, logger):
        self._reach("after_backward")

    def batch_end(self, state, logger):
        gc.collect()
        self.live_bytes.append(torch.cuda.memory_allocated() if torch.cuda.is_initialized() else _host_tensor_bytes())

    def _after_module(self, place, module, inputs, output):
        self._reach(place)
        hidden = output if torch.is_tensor(output) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self._reach(f"{place} backward"))

    def _break_operator(self, namespace, name, place):
        operator = getattr(namespace, name)

        def failing(*arguments, **more):
            if self._place == place:
                self._calls += 1
                if self._calls == 2:
                    self._reach(place)
            return operator(*arguments, **more)

        setattr(namespace, name, failing)

    def _reach(self, place):
        if place == self._place:
            self._place = None
            self.failures.append(place)
            raise torch.OutOfMemoryError(f"out of memory at {place}")


def _host_tensor_bytes():
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = set()
    for tensor in tensors:
        # torch 2.7 leaves tensors without any storage behind.
        with contextlib.suppress(RuntimeError, NotImplementedError):
            storages |= set() if tensor.is_meta else {tensor.untyped_storage()}
    return sum(storage.nbytes() for storage in storages)


def once_a_step(faults, step, batch):
    """In the step's second microbatch, so that there are gradients to throw away, unless only the first gathers."""
    in_first = faults.gathers_once and faults.places[step % len(faults.places)] == "gather"
    return [seen for seen, _, _ in faults.microbatches].count(step) == (0 if in_first else 1)


def above_two_examples(faults, step, batch):
    return batch["num_examples"] > 2


def always(faults, step, batch):
    return True


class FailingRecipe(RecordingRecipe):
    """`probe` has the last rank's failures and microbatches."""

    def __init__(self, config, places, fails):
        super().__init__(config)
        self.faults = Faults(places, fails, config.fsdp_config.sharding_strategy == "SHARD_GRAD_OP")

    def build_callbacks(self):
        return [*super().build_callbacks(), self.faults]

    def run(self):
        super().run()
        own = {name: getattr(self.faults, name) for name in ("failures", "microbatches", "live_bytes")}
        self.probe = ranks.gather(own)[-1]


def failing(places, fails):
    return functools.partial(FailingRecipe, places=places, fails=fails)
