"""Runs that are too short to compile, on the kernels for norms, rotary embeddings and gated MLPs."""

import pytest

from tests.model.lora.test_lora import with_lora
from tests.support.jobs import RecordingRecipe, job_config, train
from tests.support.models import needs_current, tiny_model
from tests.support.reference import relative_distance
from tests.support.saving import saving
from tests.training.test_on_gpu import assert_close_to_plain_loop

pytestmark = [pytest.mark.gpu, needs_current]
ON_KERNELS = "layer kernels; not compiled (it would not repay its time)"


@pytest.mark.parametrize(
    ("family", "sizes", "ranks"),
    [("llama", {"head_dim": 64}, 2), ("gemma2", {}, 1), ("qwen3", {}, 1), ("mixtral", {"num_experts_per_tok": 8}, 1)],
)
def test_they_track_the_plain_loop(family, sizes, ranks, tmp_path):
    tiny_model(family, **sizes).save_pretrained(tmp_path / "model")
    job = train(job_config(tmp_path, tmp_path / "model"), ranks=ranks, gpu=True)

    assert job.fast_paths.description.endswith(f"; {ON_KERNELS}")
    assert_close_to_plain_loop(job, tmp_path / "model")


@pytest.mark.parametrize(("quantization", "recomputed", "ranks"), [(None, 0, 1), ("nf4", 2, 1), (None, 1, 2)])
def test_adapters_track_a_cpus_run(quantization, recomputed, ranks, tmp_path):
    # In bf16, or the two runs would round other values to NF4.
    tiny_model("llama", intermediate_size=1100).bfloat16().save_pretrained(tmp_path / "model")
    config = with_lora(job_config(tmp_path, tmp_path / "model"), quantization, init_lora_weights=False)
    job = train(config, recipe=saving(recomputed=recomputed), ranks=ranks, gpu=True)
    exact = train(config, "precision=fp32", f"save_folder={tmp_path / 'exact'}")

    assert job.fast_paths.description.endswith(f"; {ON_KERNELS}")
    assert relative_distance(job.gradients[0], exact.gradients[0]) < 5e-2


class WithAFaultyKernel(RecordingRecipe):
    def build_fast_paths(self, model, plan):
        from llmft.kernels import rotary_triton

        right = rotary_triton.rotary
        rotary_triton.rotary = lambda *inputs: 1.03 * right(*inputs)
        return super().build_fast_paths(model, plan)


def test_a_faulty_kernel_leaves_the_model_its_own_layers(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), recipe=WithAFaultyKernel, gpu=True)

    assert "no layer kernels (their rotary embeddings differ from torch's)" in job.fast_paths.description
    assert_close_to_plain_loop(job, saved_model("llama"))


class AddsInPlace(RecordingRecipe):
    def build_model(self):
        def forward(block, states, **options):
            states = states + block.self_attn(block.input_layernorm(states), **options)[0]
            return states.add_(block.mlp(block.post_attention_layernorm(states)))

        type((model := super().build_model()).model.model.layers[0]).forward = forward
        return model


def test_a_block_that_overwrites_a_norms_input_keeps_its_own_layers(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), recipe=AddsInPlace, gpu=True)

    assert "no layer kernels (a LlamaDecoderLayer raised RuntimeError" in job.fast_paths.description
    assert_close_to_plain_loop(job, saved_model("llama"))


def test_compile_false_leaves_the_model_its_own_layers(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), "compile=false", gpu=True)

    assert job.fast_paths.description.endswith("fused loss; not compiled")
