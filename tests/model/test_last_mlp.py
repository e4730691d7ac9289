"""The last block's MLP runs on target positions only, wherever that changes no result."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch

from llmft import CausalLM
from llmft.activations.checkpointing import Savings, allow_recomputing, save_memory
from llmft.batches.sample import IGNORED, Sample, TokenSequence
from llmft.kernels import cross_entropy
from llmft.model.checks.last_mlp import check_last_mlp
from llmft.model.checks.probe import CheckFailed, Probe
from llmft.runtime import compat
from tests.model.test_fast_paths import BOTH_PRECISIONS, choose
from tests.support.models import tiny_model
from tests.support.reference import relative_distance


def examples_with_long_prompts(count):
    random = np.random.RandomState(count)
    rows = [random.randint(3, 100, random.randint(50, 60)) for _ in range(count)]
    return [TokenSequence(ids, np.where(np.arange(len(ids)) < 45, IGNORED, ids)) for ids in rows]


def collated(model, examples):
    return model.collate([Sample((example,)) for example in examples])


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("recomputes", [None, "llmft", "transformers"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_gradients_are_those_of_the_whole_model(family, recomputes):
    plain, examples = tiny_model(family), examples_with_long_prompts(6)
    model, _ = choose(copy.deepcopy(plain))
    allow_recomputing([model.paths.last_mlp.block])
    save_memory([model.paths.last_mlp.block], Savings(int(recomputes == "llmft")))
    if recomputes == "transformers":
        model.model.gradient_checkpointing_enable({"use_reentrant": False})
    batch, rows_seen = collated(model, examples), set()
    watched = next(model.paths.last_mlp.mlp.children())
    watched.register_forward_pre_hook(lambda module, inputs: rows_seen.add(inputs[0].shape[:-1].numel()))

    model.train()(batch)["loss"].backward()
    for example in examples:
        ids, labels = (torch.tensor(values)[None] for values in (example.input_ids, example.labels))
        (plain(input_ids=ids, labels=labels).loss * example.num_targets / batch["num_targets"]).backward()

    assert rows_seen == {batch["input_ids"].numel() if recomputes else 128}
    assert relative_distance(gradients(model.model), gradients(plain)) < 1e-5


def _with_the_one_before(module, inputs, output):
    return output + 0.01 * torch.nn.functional.pad(output[:, :-1], (0, 0, 1, 0))


def _with_its_position(module, inputs, output):
    return output + torch.arange(output.shape[1])[:, None]


@BOTH_PRECISIONS
@pytest.mark.parametrize(
    ("place", "hook", "problem"),
    [
        ("model.layers.1.mlp.up_proj", _with_the_one_before, "reaches other positions"),
        ("model.norm", _with_the_one_before, "reaches other positions"),
        ("model.layers.1.mlp.up_proj", _with_its_position, "depends on the position"),
    ],
)
def test_the_check_catches_what_would_change_the_logits(place, hook, problem, dtype):
    model, _ = choose(tiny_model("llama"), dtype)
    model.model.get_submodule(place).register_forward_hook(hook)

    with pytest.raises(CheckFailed, match=problem):
        check_last_mlp(Probe(model.eval(), torch.device("cpu"), model.paths), model.paths.last_mlp, 24)


def test_it_is_left_whole_for_whatever_may_read_other_positions():
    class OwnForward(CausalLM):
        def forward(self, batch):
            return super().forward(batch)

    assert choose(tiny_model("llama"), model_class=OwnForward)[1].last_mlp is None
    assert choose(tiny_model("mixtral", output_router_logits=True))[0].paths.last_mlp is None
    assert choose(tiny_model("llama"), fused_loss=False)[0].paths.last_mlp is None


@pytest.mark.sweep
def test_no_count_of_tokens_or_targets_is_compiled_anew(monkeypatch):
    graphs = []
    backend = functools.partial(torch.compile, backend=lambda graph, inputs: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", backend)
    torch.compiler.reset()
    model, paths = choose(tiny_model("llama"), compile=True)
    model.use(dataclasses.replace(paths, compiled=False, loss_kernel=cross_entropy.cross_entropy_and_gradient), [])
    counts = []

    for count in (3, 6, 20, 2):
        with compat.compiler_settings(64):
            model.train()(collated(model, examples_with_long_prompts(count)))["loss"].backward()
        counts.append(len(graphs))

    assert len(set(counts)) == 1
    assert sum("index_copy" in graph.code for graph in graphs) == 1
