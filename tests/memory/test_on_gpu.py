"""Memory on a real GPU: the measured budget, real out-of-memory errors, offload, NF4 and fp16."""

import functools
import gc

import composer
import pytest
import torch

from llmft.config.units import GIB
from llmft.hardware.device_memory import outside_the_allocator
from llmft.hardware.host_tensors import copied_into
from llmft.kernels import nf4
from llmft.memory.budget import Budget
from llmft.memory.trials import TRAINING
from llmft.parallel import ranks
from llmft.runtime import ConfigError
from tests.model.lora.test_lora import Observed, assert_gives_the_live_logits, with_lora
from tests.sharding.test_offload import InSmallPieces, offloaded
from tests.support.jobs import RecordingRecipe, assert_equals_plain_loop, job_config, token_rows, train
from tests.support.models import tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, nf4_rounded, relative_distance
from tests.support.resuming import assert_bit_equal, assert_same_records, resumable_config, train_until
from tests.training.test_on_gpu import COMPILED, assert_close_to_plain_loop

pytestmark = pytest.mark.gpu
EXACT = ["precision=fp32", "compile=false"]


@pytest.fixture
def wide_job(tmp_path):
    """Activations of about 0.5 GiB a rank, beside few weights."""
    tiny_model("llama", hidden_size=128, intermediate_size=1024, num_hidden_layers=4).save_pretrained(
        tmp_path / "model"
    )
    config = job_config(tmp_path, tmp_path / "model", token_rows(4 * 96, longest=250))
    return config | {"global_train_batch_size": 96, "optimizer": {"name": "sgd", "lr": 0.01}, "export": None}


class Squeeze(composer.Callback):
    """In step 2 the last rank has half of the memory that its first step took. In step 3, backward asks for more."""

    def __init__(self):
        self.held, self.attempts = [], []
        self._is_squeezed = ranks.rank() == ranks.world_size() - 1

    def batch_start(self, state, logger):
        if state.timestamp.batch == 1 and self._is_squeezed:
            torch.cuda.empty_cache()
            half = (torch.cuda.memory_allocated() + torch.cuda.max_memory_allocated()) / 2
            torch.cuda.set_per_process_memory_fraction(half / torch.cuda.mem_get_info()[1])

            def greedy(module, inputs, output):
                if self.attempts[-1] == 3 and self.attempts.count(3) == 1:
                    output.register_hook(lambda gradient: gradient + gradient.new_zeros(int(half))[0])

            state.model.model.model.layers[1].mlp.register_forward_hook(greedy)

    def before_train_batch(self, state, logger):
        self.attempts.append(state.timestamp.batch.value + 1)

    def batch_end(self, state, logger):
        state.outputs = state.loss = torch.Tensor()
        gc.collect()
        self.held.append(torch.cuda.memory_allocated())


class Squeezed(RecordingRecipe):
    def build_callbacks(self):
        self.squeeze = Squeeze()
        return [*super().build_callbacks(), self.squeeze]

    def run(self):
        super().run()
        errors = torch.cuda.memory_stats()["num_ooms"]
        self.probe = ranks.gather({"held": self.squeeze.held, "attempts": self.squeeze.attempts, "errors": errors})


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
def test_real_out_of_memory_errors_on_one_rank_leave_the_gradients_as_they_were(
    strategy, world_size, wide_job, tmp_path
):
    settings = [*EXACT, f"fsdp_config.sharding_strategy={strategy}"]
    job = train(wide_job, *settings, ranks=world_size, recipe=Squeezed, gpu=True)
    undisturbed = train(wide_job, *settings, f"save_folder={tmp_path / 'undisturbed'}", gpu=True)

    *others, squeezed = job.probe
    assert min(map(squeezed["attempts"].count, (2, 3))) >= 2
    assert squeezed["errors"] >= 2
    assert [rank["errors"] for rank in others] == [0] * (world_size - 1)
    assert max(map(relative_distance, job.gradients, undisturbed.gradients)) < 1e-5
    assert_same_records(job.records, undisturbed.records)
    assert all(rank["held"][-1] <= rank["held"][0] + 2**20 for rank in job.probe)


def test_real_errors_on_one_rank_of_a_context_leave_them_too(wide_job, tmp_path):
    job = train(wide_job, *EXACT, "parallelism.context=2", ranks=2, recipe=Squeezed, gpu=True)
    undisturbed = train(wide_job, *EXACT, f"save_folder={tmp_path / 'undisturbed'}", gpu=True)

    assert [rank["errors"] >= 2 for rank in job.probe] == [False, True]
    assert max(map(relative_distance, job.gradients, undisturbed.gradients)) < 1e-5


class ReportsPeak(RecordingRecipe):
    def run(self):
        super().run()
        self.probe = self.microbatching.budgets[TRAINING], torch.cuda.max_memory_reserved()


def test_auto_stays_within_the_limit_and_recomputes_only_under_a_tight_one(wide_job, tmp_path):
    def run(allowed):
        limit = f"max_device_memory={(outside_the_allocator(1) + allowed) // 2**20}MiB"
        return train(wide_job, *EXACT, limit, f"save_folder={tmp_path / str(allowed)}", recipe=ReportsPeak, gpu=True)

    roomy, tight = run(4 * GIB), run(GIB // 4)

    assert roomy.probe[0] == Budget(roomy.probe[0].tokens, 0)
    assert tight.probe[0].tokens < roomy.probe[0].tokens
    assert tight.probe[1] <= GIB // 4
    assert "Out of memory" not in tight.output
    assert max(map(relative_distance, tight.gradients, roomy.gradients)) < 1e-5


def test_a_long_example_gets_the_savings_that_it_needs_and_short_ones_get_fewer(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8, "head_dim": 64}
    tiny_model("llama", max_position_embeddings=2**17, **sizes).save_pretrained(tmp_path / "model")
    ids = torch.randint(3, 131, (100_000,), generator=torch.Generator().manual_seed(0)).tolist()
    config = job_config(tmp_path, tmp_path / "model", [{"input_ids": ids, "labels": ids}, *token_rows(13)])
    config |= {"max_seq_len": 2**17, "compile": False}

    roomy = train(config, recipe=ReportsPeak, gpu=True)
    tight = train(config, "max_device_memory=2GiB", f"save_folder={tmp_path / 'tight'}", recipe=ReportsPeak, gpu=True)

    assert tight.probe[0].is_tiled
    assert tight.probe[0].offloaded
    assert tight.probe[0].tokens < len(ids)
    assert relative_distance(tight.gradients[0], roomy.gradients[0]) < 2e-2


def test_a_model_that_cannot_fit_is_refused_with_overrides_that_make_it(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 8}
    tiny_model("llama", **sizes).save_pretrained(tmp_path / "model")
    config = job_config(tmp_path, tmp_path / "model") | {"optimizer": {"name": "adamw"}, "compile": False}
    config["max_device_memory"] = "1.5GiB"

    with pytest.raises(ConfigError, match=r"but the GPU has 768 MiB for them; add ") as refusal:
        train(config, gpu=True)
    overrides = str(refusal.value).partition("; add ")[2].partition(",")[0].split()
    assert len(train(config, *overrides, gpu=True).steps) == 3


@pytest.mark.parametrize(("kind", "world_size"), [("cpu", 1), ("cpu", 2), ("nvme", 2)])
def test_offload_equals_the_plain_loop(kind, world_size, saved_model, tmp_path):
    settings = [*EXACT, *offloaded(kind, tmp_path), "device_train_microbatch_tokens=48"]
    settings.append(f"fsdp_config.activation_cpu_offload={world_size == 1}")
    job = train(job_config(tmp_path, saved_model("llama")), *settings, ranks=world_size, gpu=True)

    assert_equals_plain_loop(job, saved_model("llama"))


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_checkpoints_move_between_offloaded_and_plain_runs(optimizer, saved_model, tmp_path):
    config = resumable_config(tmp_path, saved_model("llama")) | {"optimizer": {"name": optimizer, "lr": 3e-3}}
    leg = functools.partial(train_until, recipe=InSmallPieces, gpu=True)
    unbroken = leg(None, config, *EXACT, f"save_folder={tmp_path / 'unbroken'}")
    first = leg(3, config, *EXACT, *offloaded("cpu", tmp_path))
    second = leg(None, config, *EXACT, *offloaded("nvme", tmp_path))

    assert_same_records(second.records, unbroken.records, 1e-5 if optimizer == "adamw" else 1e-3)
    assert_bit_equal(second.probe.first, first.probe.last)


def _is_whole_there_and_back():
    source = torch.randn(9001, 4099)
    there = copied_into(torch.empty_like(source, device="cuda"), source)
    return torch.equal(there, source.cuda()) and torch.equal(copied_into(torch.empty_like(source), there), source)


def test_a_copy_in_stages_is_whole():
    assert run_ranks(1, _is_whole_there_and_back, gpu=True) == [True]


def _decoded(weight):
    codes, scales = nf4.quantize(weight.cuda(), torch.device("cuda"))
    assert nf4.fastest_decoder(codes.device) is not nf4.decode_in_torch
    return nf4.dequantize(codes, scales, weight.shape[1]).cpu()


def test_the_nf4_kernel_equals_the_reference():
    weight = torch.randn(77, 200, generator=torch.Generator().manual_seed(0)).bfloat16()
    [decoded] = run_ranks(1, _decoded, weight, gpu=True)

    torch.testing.assert_close(decoded, nf4_rounded(weight.float()).bfloat16())


def test_qlora_is_the_same_on_one_and_two_ranks_and_merges(tmp_path):
    tiny_model("llama", hidden_size=96).save_pretrained(tmp_path / "model")
    config = with_lora(job_config(tmp_path, tmp_path / "model"), "nf4")
    exact = train(config, *EXACT, ranks=2, recipe=Observed, gpu=True)
    fast = [train(config, COMPILED, f"save_folder={tmp_path / str(count)}", ranks=count, gpu=True) for count in (1, 2)]

    assert_gives_the_live_logits(load_plain(exact.folder / "hf"), exact)
    for job in fast:
        assert job.fast_paths.description == "packed, with flash attention; fused loss; layer kernels; compiled"
        assert [step["loss"] for step in job.steps] == pytest.approx([step["loss"] for step in exact.steps], rel=5e-3)


class OnVolta(RecordingRecipe):
    def __init__(self, config):
        torch.cuda.get_device_capability = lambda device=None: (7, 0)
        super().__init__(config)


@pytest.mark.parametrize(("recipe", "override"), [(RecordingRecipe, "precision=amp_fp16"), (OnVolta, "precision=auto")])
def test_fp16_tracks_the_plain_loop_and_is_the_default_without_bf16(recipe, override, saved_model, tmp_path):
    compiles = f"compile={recipe is not OnVolta}"
    job = train(job_config(tmp_path, saved_model("llama")), override, compiles, recipe=recipe, gpu=True)

    assert "amp_fp16" in job.output
    assert ("no variable-length flash attention on this GPU" in job.output) == (recipe is OnVolta)
    assert_close_to_plain_loop(job, saved_model("llama"))
