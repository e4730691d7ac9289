"""The GPU path: flash attention, bf16, the compiler and NCCL."""

import inspect
import shutil
from concurrent.futures import ThreadPoolExecutor

import composer
import numpy as np
import pytest
import torch
import transformers

import llmft
from llmft.batches.microbatch import Layout, packed
from llmft.batches.sample import TokenSequence
from llmft.hardware.host_tensors import pinned
from llmft.model.forward.packed_attention import packed_attention
from llmft.model.forward.packing import packing_arguments
from llmft.runtime import compat
from tests.model.lora.test_lora import with_lora
from tests.model.test_last_mlp import examples_with_long_prompts
from tests.support.jobs import LR, RecordingRecipe, assert_equals_plain_loop, batches_of, job_config, token_rows, train
from tests.support.models import CORE_FAMILIES, needs_current, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_loss, plain_steps, relative_distance, unshifted_loss
from tests.support.resuming import assert_bit_equal, assert_same_records, train_until
from tests.support.saving import saving
from tests.support.shards import with_data, write_mds
from tests.training.test_equalities import PADDED_FAMILIES

pytestmark = pytest.mark.gpu
# As a long run is by default.
COMPILED = "compile=true"


def assert_close_to_plain_loop(job, folder, rows=None, auto_class=transformers.AutoModelForCausalLM):
    """bf16 keeps 8 bits, and these tiny models average over few values."""
    model = load_plain(folder, auto_class)
    loss_of = plain_loss if auto_class is transformers.AutoModelForCausalLM else unshifted_loss
    expected = plain_steps(
        model, batches_of(rows or token_rows()), torch.optim.SGD(model.parameters(), LR), loss_of=loss_of
    )
    assert [step["loss"] for step in job.steps] == pytest.approx([step["loss"] for step in expected], rel=5e-3)
    assert relative_distance(job.gradients[0], expected[0]["gradients"]) < 5e-2


@pytest.mark.parametrize(("family", "ranks"), [("opt", 1), ("gemma2", 2), ("bloom", 2)])
def test_fp32_on_the_gpu_equals_the_plain_loop(family, ranks, saved_model, tmp_path):
    settings = ["precision=fp32", "compile=false", "device_train_microbatch_tokens=48"]
    job = train(job_config(tmp_path, saved_model(family)), *settings, ranks=ranks, gpu=True)

    assert_equals_plain_loop(job, saved_model(family))


@pytest.mark.parametrize("family", [*CORE_FAMILIES, "mistral"])
def test_the_default_path_is_fast_and_tracks_the_plain_loop(family, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model(family)), COMPILED, gpu=True)

    assert_close_to_plain_loop(job, saved_model(family))
    assert job.fast_paths.fused_loss
    assert job.fast_paths.compiled, job.fast_paths.description
    has_flash = compat.HAS_VARLEN_ATTENTION and family not in {*PADDED_FAMILIES, "gemma2"}
    assert ("with flash attention" in job.fast_paths.description) == has_flash


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"])
def test_two_nccl_ranks_track_the_plain_loop(strategy, saved_model, tmp_path):
    settings = [
        COMPILED,
        f"fsdp_config.sharding_strategy={strategy}",
        f"fsdp_config.activation_checkpointing={strategy == 'FULL_SHARD'}",
    ]
    job = train(
        job_config(tmp_path, saved_model("llama")), "device_train_microbatch_tokens=48", *settings, ranks=2, gpu=True
    )

    assert_close_to_plain_loop(job, saved_model("llama"))
    assert job.fast_paths.compiled


def test_a_short_run_is_not_compiled(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), gpu=True)

    assert_close_to_plain_loop(job, saved_model("llama"))
    assert job.fast_paths.description.endswith("not compiled (it would not repay its time)")


class ReportsKernels(RecordingRecipe):
    def build_fast_paths(self, model, plan):
        fast_paths = super().build_fast_paths(model, plan)
        self.probe = fast_paths.tiled_attention
        return fast_paths


@pytest.mark.parametrize(("head_size", "ranks"), [(64, 1), (128, 2)])
def test_our_own_attention_kernels_track_the_plain_loop(head_size, ranks, tmp_path):
    tiny_model("llama", head_dim=head_size).save_pretrained(tmp_path / "model")
    job = train(job_config(tmp_path, tmp_path / "model"), COMPILED, ranks=ranks, recipe=ReportsKernels, gpu=True)

    assert_close_to_plain_loop(job, tmp_path / "model")
    assert job.fast_paths.description == "packed, with flash attention; fused loss; layer kernels; compiled"
    assert job.probe == (torch.cuda.get_device_capability()[0] == 9)


@needs_current
@pytest.mark.parametrize(
    ("family", "sizes", "quantization", "is_tiled"),
    [
        ("llama", {"intermediate_size": 4096}, None, False),
        ("llama", {"intermediate_size": 4096}, "nf4", False),
        ("llama", {}, None, True),
        ("mixtral", {"num_experts_per_tok": 8}, None, False),
    ],
)
def test_an_adapters_blocks_may_keep_less_and_redo_less(family, sizes, quantization, is_tiled, tmp_path):
    # In bf16, or the two runs would round other values to NF4.
    tiny_model(family, head_dim=64, **sizes).bfloat16().save_pretrained(tmp_path / "model")
    config = with_lora(job_config(tmp_path, tmp_path / "model"), quantization, init_lora_weights=False)
    job = train(
        config, COMPILED, recipe=saving(recomputed=2, offloaded=2, is_tiled=is_tiled, keeping_attention=1), gpu=True
    )
    exact = train(config, "precision=fp32", f"save_folder={tmp_path / 'exact'}")

    assert all(job.probe)
    assert relative_distance(job.gradients[0], exact.gradients[0]) < 5e-2


@needs_current
@pytest.mark.parametrize(
    ("family", "sizes", "ranks"),
    [
        # Every token goes to every expert, as below.
        ("gpt_oss", {"head_dim": 64, "num_experts_per_tok": 4, "intermediate_size": 36}, 1),
        ("gemma2", {"head_dim": 256, "query_pre_attn_scalar": 256}, 1),
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}, 2),
        ("llama4_text", {"head_dim": 128, "num_experts_per_tok": 2}, 1),
        ("qwen3_5_text", {"linear_key_head_dim": 64, "linear_value_head_dim": 64}, 1),
        ("granitemoehybrid", {"num_experts_per_tok": 4, "mamba_d_state": 64, "mamba_expand": 8}, 1),
    ],
)
def test_every_kind_of_layer_is_packed_and_compiled(family, sizes, ranks, tmp_path, monkeypatch):
    model = tiny_model(family, **sizes)
    # transformers 5.17 would give the reference's tensors on the CPU to flash-linear-attention.
    if rule := getattr(code := inspect.getmodule(model), "torch_chunk_gated_delta_rule", None):
        monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", inspect.unwrap(rule))
    # As in trained weights. Nothing else scales Gemma 4's scores, and plain autocast would be 14% off.
    for name, weight in model.named_parameters() if family == "gemma4_text" else ():
        weight.data *= len(weight) ** -0.5 if "k_norm" in name else 1
    model.save_pretrained(tmp_path / "model")
    job = train(job_config(tmp_path, tmp_path / "model"), COMPILED, ranks=ranks, gpu=True)

    assert job.fast_paths.description == "packed, with flash attention; fused loss; layer kernels; compiled"
    assert_close_to_plain_loop(job, tmp_path / "model")


@needs_current
@pytest.mark.parametrize(
    ("family", "quantization", "ranks"), [("gpt_oss", "nf4", 2), ("gpt_oss", None, 1), ("mixtral", None, 1)]
)
def test_adapters_on_experts_track_a_cpus_run(family, quantization, ranks, tmp_path):
    # In bf16, or the two runs would round other values to NF4.
    tiny_model(family, num_local_experts=4, num_experts_per_tok=4).bfloat16().save_pretrained(tmp_path / "model")
    config = with_lora(job_config(tmp_path, tmp_path / "model"), quantization, init_lora_weights=False)
    job, exact = train(config, COMPILED, ranks=ranks, gpu=True), train(config, f"save_folder={tmp_path / 'cpu'}")

    assert [step["loss"] for step in job.steps] == pytest.approx([step["loss"] for step in exact.steps], rel=5e-3)
    assert relative_distance(job.gradients[0], exact.gradients[0]) < 5e-2


def test_long_prompts_whose_positions_the_last_mlp_skips_track_the_plain_loop(saved_model, tmp_path):
    examples = examples_with_long_prompts(15)
    rows = [{"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()} for example in examples]
    job = train(job_config(tmp_path, saved_model("llama"), rows), COMPILED, gpu=True)

    assert_close_to_plain_loop(job, saved_model("llama"), rows)
    assert job.fast_paths.compiled, job.fast_paths.description


def test_two_nccl_ranks_stream_shards(saved_model, tmp_path):
    remote = write_mds(tmp_path / "remote", token_rows(), compression="zstd")
    config = with_data(job_config(tmp_path, saved_model("llama")), remote=remote, shuffle=False)

    assert_equals_plain_loop(train(config, "precision=fp32", "compile=false", ranks=2, gpu=True), saved_model("llama"))


def test_a_mixture_of_experts_tracks_the_plain_loop(tmp_path):
    # Every token goes to every expert: rounding would flip a close choice between two, and the gradient with it.
    tiny_model("mixtral", num_local_experts=4, num_experts_per_tok=4).save_pretrained(tmp_path / "model")
    job = train(job_config(tmp_path, tmp_path / "model"), COMPILED, gpu=True)

    assert_close_to_plain_loop(job, tmp_path / "model")
    assert job.fast_paths.description == "packed, with flash attention; fused loss; layer kernels; compiled"


def test_attention_dropout_trains_packed_with_flash_attention(tmp_path):
    tiny_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1).save_pretrained(tmp_path / "model")
    job = train(job_config(tmp_path, tmp_path / "model"), COMPILED, "max_duration=8ep", gpu=True)

    assert job.fast_paths.layout is Layout.PACKED
    assert job.fast_paths.compiled, job.fast_paths.description
    assert job.steps[-3]["loss"] < job.steps[0]["loss"] - 0.1


def _attention_errors(window, dropout):
    torch.manual_seed(0)
    examples = [TokenSequence(np.zeros(length, int), np.zeros(length, int)) for length in (300, 1, 77)]
    arguments = packing_arguments(packed(examples, row_multiple=128))
    arguments["cu_seq_lens_q"] = arguments["cu_seq_lens_q"].cuda()
    inputs = [torch.randn(1, heads, 384, 64, device="cuda").bfloat16().float() for heads in (8, 2, 2)]
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        leaves = [states.to(dtype).requires_grad_() for states in inputs]
        rate = dropout if dtype == torch.bfloat16 else 0.0
        output, _ = packed_attention(None, *leaves, None, **arguments, scaling=0.2, sliding_window=window, dropout=rate)
        results.append(dict(enumerate([output, *torch.autograd.grad(output.square().sum(), leaves)])))
    return [relative_distance({0: results[0][index].float()}, {0: results[1][index]}) for index in range(4)]


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
@pytest.mark.parametrize("window", [None, 4])
def test_the_flash_kernel_equals_attention_example_by_example(window, dropout):
    [errors] = run_ranks(1, _attention_errors, window, dropout, gpu=True)

    assert max(errors) < 2e-2


class NoWaiting(RecordingRecipe):
    """Makes any wait for the GPU an error, from the start of a step's update to the next step's last backward pass."""

    def build_callbacks(self):
        class Forbid(composer.Callback):
            def after_train_batch(self, state, logger):
                # The first update makes the optimizer's state, and the last is followed by the export.
                if 0 < state.timestamp.batch.value < 5:
                    torch.cuda.set_sync_debug_mode("error")

            def after_backward(self, state, logger):
                if state.batch["is_last"]:
                    torch.cuda.set_sync_debug_mode("default")

            def fit_start(self, state, logger):
                send = state.device.tensor_to_device

                def checked(tensor):
                    # The debug mode misses that a large copy from other memory waits.
                    assert tensor.numel() == 1 or tensor.is_pinned()
                    return send(tensor)

                state.device.tensor_to_device = checked

        return [*super().build_callbacks(), Forbid()]


@pytest.mark.parametrize(("family", "strategy", "ranks"), [("llama", "auto", 1), ("opt", "FULL_SHARD", 2)])
def test_a_step_waits_for_the_gpu_only_to_check_its_gradients(family, strategy, ranks, saved_model, tmp_path):
    settings = ["compile=false", "device_train_microbatch_tokens=48", f"fsdp_config.sharding_strategy={strategy}"]
    config = job_config(tmp_path, saved_model(family)) | {"optimizer": {"name": "adamw"}, "max_duration": "2ep"}
    job = train(config, *settings, ranks=ranks, recipe=NoWaiting, gpu=True)

    assert len(job.steps) == 6


def _pinned():
    batch = pinned({"ids": torch.arange(3).expand(2, 3), "sent": torch.ones(1, device="cuda"), "lengths": [3, 3]})
    return batch["ids"].is_pinned(), batch["ids"].tolist(), batch["sent"].is_cuda, batch["lengths"]


def test_any_tensor_of_a_microbatch_on_the_host_is_pinned():
    assert run_ranks(1, _pinned, gpu=True) == [(True, [[0, 1, 2]] * 2, True, [3, 3])]


def _peak_bytes_of_loading_and_export(config):
    recipe = llmft.Recipe(llmft.load_config(config))
    trainer = recipe.build_trainer()
    trainer.engine.run_event("fit_end")
    return torch.cuda.max_memory_allocated()


def test_no_gpu_holds_the_whole_model_while_loading_or_exporting(tmp_path):
    model = tiny_model("llama", hidden_size=1024, intermediate_size=2048, num_hidden_layers=24, num_attention_heads=8)
    model.save_pretrained(tmp_path / "model")
    config = job_config(tmp_path, tmp_path / "model") | {"compile": False}

    peaks = run_ranks(2, _peak_bytes_of_loading_and_export, config, gpu=True)

    assert max(peaks) < 0.75 * 4 * model.num_parameters()
    assert relative_distance(load_plain(tmp_path / "run" / "hf").state_dict(), model.state_dict()) == 0


@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw", 1e-5), ("adamw_8bit", 1e-3)])
def test_two_then_one_then_three_nccl_ranks_equal_the_unbroken_run(optimizer, tolerance, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {
        "precision": "fp32",
        "compile": False,
        "max_duration": "8ba",
        "optimizer": {"name": optimizer, "lr": 3e-3},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "4ba"},
        "save_interval": "2ba",
    }
    with ThreadPoolExecutor(1) as beside:
        unbroken = beside.submit(train_until, None, config, f"save_folder={tmp_path / 'unbroken'}", gpu=True)
        train_until(3, config, ranks=2, gpu=True)
        # So that the next leg starts from the save that the ranks made in the background.
        shutil.rmtree(tmp_path / "run/checkpoints/ba3")
        second, third = train_until(5, config, gpu=True), train_until(None, config, ranks=3, gpu=True)

    assert [step["world_size"] for step in third.steps] == [2, 2, 1, 1, 1, 3, 3, 3]
    assert_same_records(third.records, unbroken.result().records, tolerance)
    assert_bit_equal(third.probe.first, second.probe.last)
