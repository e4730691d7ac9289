"""`amp_fp8`, which a CPU emulates."""

import copy
import importlib.util
import itertools
import sys

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from llmft.model.checks.kernels import check_float8_casts
from llmft.model.checks.probe import CheckFailed
from llmft.runtime import ConfigError
from tests.model.lora.test_lora import with_lora
from tests.support.jobs import LR, RecordingRecipe, batches_of, job_config, token_rows, train, write_rows
from tests.support.models import tiny_config
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_steps, relative_distance

FP8 = "precision=amp_fp8"
needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="`make test-fp8` brings torchao")
PLACES = [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]


@pytest.fixture
def config(tmp_path):
    """Its MLP and two of its attention's four products are wide enough."""
    sizes = {"hidden_size": 512, "intermediate_size": 528, "num_attention_heads": 8, "num_key_value_heads": 2}
    torch.manual_seed(0)
    # With transformers' own weights: at this width a tiny model's would make each attention a hard choice.
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", **sizes, num_hidden_layers=1))
    model.save_pretrained(tmp_path / "model")
    evaluation = {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", token_rows(3, seed=1))}}
    return job_config(tmp_path, tmp_path / "model") | {"eval_loader": evaluation, "eval_first": True}


@needs_torchao
@pytest.mark.parametrize("gpu", PLACES)
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_tracks_the_plain_loop_but_rounds_more_than_bf16(ranks, gpu, config, tmp_path):
    """fp8 keeps 4 bits of a value, and 3 of a gradient."""
    job = train(config, FP8, ranks=ranks, gpu=gpu)
    model = load_plain(tmp_path / "model")
    expected = plain_steps(model, batches_of(token_rows()), torch.optim.SGD(model.parameters(), LR))

    assert "fp8: 5 linear layers" in job.output
    assert job.fast_paths.compiled == gpu, job.fast_paths.description
    assert [step["loss"] for step in job.steps] == pytest.approx([step["loss"] for step in expected], rel=1e-2)
    assert 0.02 < relative_distance(job.gradients[0], expected[0]["gradients"]) < 0.15
    assert relative_distance(load_plain(job.folder / "hf").state_dict(), model.state_dict()) < 1e-2


@needs_torchao
def test_an_adapter_trains_on_an_fp8_base_and_is_evaluated_in_bf16(config, tmp_path):
    job = train(with_lora(config), FP8)
    bf16 = train(config, "precision=amp_bf16", f"save_folder={tmp_path / 'bf16'}")

    assert "fp8: 5 linear layers" in job.output
    assert job.evaluations[0]["eval_loss"] == bf16.evaluations[0]["eval_loss"]
    assert 0.02 < relative_distance(job.gradients[0], bf16.gradients[0]) < 0.15


@needs_torchao
def test_a_model_with_no_layer_for_it_is_refused(saved_model, tmp_path):
    with pytest.raises(ConfigError, match=r"^precision: amp_fp8 needs plain linear layers .* use amp_bf16"):
        train(job_config(tmp_path, saved_model("llama")), FP8)


@needs_torchao
def test_a_layer_takes_any_number_of_rows():
    from llmft.model.float8 import train_in_float8

    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(512, 528))
    plain = copy.deepcopy(block)
    train_in_float8([block], torch.device("cpu"))

    for count in (0, 5, 16):
        rows = torch.randn(count, 512)
        torch.testing.assert_close(block(rows).float(), plain(rows), rtol=0, atol=0.2)


def _distances_from_torchao(device, trains):
    from llmft.model.float8 import train_in_float8

    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(512, 528)).to(device).requires_grad_(trains)
    train_in_float8([block], torch.device(device))
    rows, direction = torch.randn(150, 512, device=device, requires_grad=True), torch.randn(150, 528, device=device)
    leaves = [rows, *(weight for weight in block.parameters() if weight.requires_grad)]
    results = []
    for layer in (torch.compile(block, backend="aot_eager", fullgraph=True), block):
        with torch.autocast(device, torch.bfloat16):
            output = layer(rows)
        results.append([output, *torch.autograd.grad(output, leaves, direction.to(output))])
    return [relative_distance({0: ours.float()}, {0: theirs.float()}) for ours, theirs in zip(*results, strict=True)]


@needs_torchao
@pytest.mark.parametrize("gpu", PLACES)
@pytest.mark.parametrize("trains", [True, False])
def test_the_compiled_product_is_torchaos_to_bf16s_rounding(trains, gpu):
    [distances] = run_ranks(1, _distances_from_torchao, "cuda" if gpu else "cpu", trains, gpu=gpu)

    assert len(distances) == (4 if trains else 2)
    assert max(distances) < 5e-3


@needs_torchao
@pytest.mark.parametrize("recomputes", [False, True])
def test_fp8_inputs_are_freed_by_backward_and_not_kept_by_a_recomputed_block(recomputes, monkeypatch):
    from llmft.kernels import float8_product
    from llmft.model import float8

    storages, allocate = [], float8_product._empty_results

    def watched(*arguments):
        results = allocate(*arguments)
        storages.extend(StorageWeakRef(result.untyped_storage()) for result in results)
        return results

    def held():
        return sum(not storage.expired() for storage in storages)

    monkeypatch.setattr(float8_product, "_empty_results", watched)
    block, rows = torch.nn.Sequential(torch.nn.Linear(512, 512)), torch.randn(16, 512, requires_grad=True)
    float8.train_in_float8([block], torch.device("cpu"))
    compiled = torch.compile(block, backend="aot_eager")

    output = checkpoint(compiled, rows, use_reentrant=False) if recomputes else compiled(rows)
    assert held() == (0 if recomputes else 1)
    output.sum().backward()
    assert held() == 0


@needs_torchao
def test_the_start_up_check_catches_a_cast_that_garbles_one_value(monkeypatch):
    from llmft.kernels import float8_product

    cast, calls = float8_product.cast, itertools.count()

    def garbling(*arguments):
        results = cast(*arguments)
        if next(calls) == 0:
            results[-1].view(torch.uint8)[5, 3] ^= 1
        return results

    check_float8_casts(torch.device("cpu"))
    monkeypatch.setattr(float8_product, "cast", garbling)
    with pytest.raises(CheckFailed, match="our fp8 casts differ"):
        check_float8_casts(torch.device("cpu"))


def _casts_equal_torchs():
    from llmft.kernels.float8_product import cast

    torch.manual_seed(0)
    values, scale = torch.randn(272, 144).exp() * torch.randn(272, 144), torch.tensor(100.0)
    values[3, 5] = torch.nan
    for source, dtype in itertools.product((values, values.bfloat16()), (torch.float8_e4m3fn, torch.float8_e5m2)):
        for wanted in ((True, True), (True, False), (False, True)):
            actual, expected = cast(source.cuda(), scale.cuda(), dtype, *wanted), cast(source, scale, dtype, *wanted)
            for ours, theirs in zip(actual, expected, strict=True):
                torch.testing.assert_close(ours.float().cpu(), theirs.float(), rtol=0, atol=0, equal_nan=True)
    return True


@needs_torchao
@pytest.mark.gpu
def test_the_cast_kernel_gives_torchs_own_bits():
    assert run_ranks(1, _casts_equal_torchs, gpu=True) == [True]


class WithoutTorchao(RecordingRecipe):
    def __init__(self, config):
        sys.modules["torchao"] = None
        super().__init__(config)


def test_without_torchao_it_is_refused_with_the_command_that_installs_it(saved_model, tmp_path):
    with pytest.raises(ConfigError, match=r"^precision: amp_fp8 .*pip install"):
        train(job_config(tmp_path, saved_model("llama")), FP8, recipe=WithoutTorchao)
