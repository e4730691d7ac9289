"""Packed rows through every kind of layer that mixes tokens, against a plain loop over one example at a time."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from llmft import CausalLM
from llmft.batches.microbatch import Layout, packed
from llmft.batches.sample import Sample, TokenSequence
from llmft.kernels.delta_rule import plain_delta_rule
from llmft.model.forward.packing import packing_arguments
from llmft.model.forward.recurrent import recurrent_layers
from tests.model.test_fast_paths import choose
from tests.support.jobs import assert_equals_plain_loop, job_config, train
from tests.support.models import HYBRID_FAMILIES, needs_current, tiny_model
from tests.support.reference import relative_distance

pytestmark = needs_current
FAMILIES = [*HYBRID_FAMILIES, "gpt_oss", "llama4_text"]


@pytest.mark.sweep(quick="qwen3_5_text-1", ci="gpt_oss-2")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_run_equals_the_plain_loop(family, ranks, saved_model, tmp_path):
    recomputes = f"fsdp_config.activation_checkpointing={ranks == 2}"
    job = train(job_config(tmp_path, saved_model(family)), "packing=true", recomputes, ranks=ranks)

    assert job.fast_paths.layout is Layout.PACKED
    assert_equals_plain_loop(job, saved_model(family))


@pytest.mark.parametrize("family", sorted(HYBRID_FAMILIES.keys() - {"gemma4_text"}))
def test_a_hybrid_still_generates_as_it_did(family):
    prompt, model = torch.arange(5, 12).unsqueeze(0), tiny_model(family).eval()
    expected = model.generate(prompt, max_new_tokens=3, do_sample=False)

    assert len(recurrent_layers(model)) == 1
    assert torch.equal(CausalLM(model).generate(prompt, max_new_tokens=3, do_sample=False), expected)


def test_the_compiler_never_traces_a_recurrent_layers_loop():
    model, operators = CausalLM(tiny_model("qwen3_5_text")), []

    def record(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    torch.compile(model.model.model.layers[0].forward, backend=record)(torch.randn(1, 9, 32), None)

    assert any("linear" in name for name in operators)
    assert not any("cumsum" in name or "conv" in name for name in operators)


@pytest.fixture
def formula_for_kernels(monkeypatch):
    monkeypatch.setattr("llmft.model.forward.recurrent_kernels.delta_rule", plain_delta_rule)
    monkeypatch.setattr("llmft.model.checks.choose.suits_recurrent_kernels", lambda probe: True)


@pytest.mark.sweep(quick="nemotron_h")
@pytest.mark.parametrize("family", sorted(HYBRID_FAMILIES.keys() - {"gemma4_text"}))
def test_a_gpus_way_through_recurrent_layers_has_the_plain_gradients(family, formula_for_kernels):
    plain, (model, paths) = tiny_model(family), choose(tiny_model(family))
    examples = [TokenSequence(ids, ids) for ids in (np.arange(5, 5 + length) for length in (9, 2, 14))]
    model.loss(model(batch := model.kind.collate([Sample((one,)) for one in examples], paths.layout)), batch).backward()
    for ids in (torch.tensor(example.input_ids)[None] for example in examples):
        (plain(ids, labels=ids).loss * (ids.shape[1] - 1) / 22).backward()

    assert paths.recurrent_kernels
    assert relative_distance(_gradients(model.model), _gradients(plain)) < 1e-5


def _gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def test_a_layer_that_no_kernel_keeps_apart_goes_by_its_own_code(formula_for_kernels):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    config = transformers.AutoConfig.for_model("jamba", vocab_size=64, use_mamba_kernels=False, **sizes, **layers)
    _, paths = choose(transformers.AutoModelForCausalLM.from_config(config))

    assert not paths.recurrent_kernels
    assert "leak into each other" in paths.description


@pytest.mark.sweep(quick="qwen3_5_text")
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_with_kernels_a_recurrent_block_is_one_graph(family):
    model, batch = CausalLM(tiny_model(family)), packed([TokenSequence(np.arange(9), np.arange(9))] * 2, 1)
    block, graphs = next(part for part in model.modules() if isinstance(part, nn.ModuleList))[0], []

    def record(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: [torch.zeros(1, 18, 32)]

    forward = torch.compile(block.forward, backend=record, dynamic=True, fullgraph=True)
    forward(torch.randn(1, 18, 32), position_embeddings=None, **packing_arguments(batch, with_scan=True))

    assert ("delta_rule" in graphs[0].code) == (family != "lfm2")
