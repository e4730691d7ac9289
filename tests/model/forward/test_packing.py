"""Packed rows through every kind of layer that mixes tokens, against a plain loop over one example at a time."""

import pytest
import torch

from llmft import CausalLM
from llmft.batches.microbatch import Layout
from llmft.model.forward.recurrent import recurrent_layers
from tests.support.jobs import assert_equals_plain_loop, job_config, train
from tests.support.models import HYBRID_FAMILIES, needs_current, tiny_model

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
