"""An export that is narrower than the trained model loses nothing on average."""

import math

import pytest
import torch

from llmft.export import rounding
from llmft.model.lora import merging
from tests.export.test_export import stored_tensors
from tests.model.lora.test_lora import with_lora
from tests.support.jobs import export, job_config, token_rows, train
from tests.support.models import tiny_model
from tests.support.ranks import run_ranks
from tests.support.resuming import assert_bit_equal, train_until

NARROW = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("value", [1.0003, -0.99999, 0.0123, 2e-8, -3e-5])
def test_a_value_goes_to_its_two_neighbours_and_stays_on_average(value, dtype):
    weight = torch.full([200_001], value)

    rounded = rounding.rounded_without_bias(weight, dtype, "name")

    low, high = rounded.unique()
    assert low.item() < value < high.item() == torch.nextafter(low, high).item()
    assert abs(rounded.double().mean() - weight[0]) < 4 * 0.5 / math.sqrt(len(weight)) * (high.item() - low.item())


@pytest.mark.parametrize("dtype", NARROW)
def test_every_value_of_the_narrow_type_keeps_its_bits_and_an_overflow_shows(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[~values.isnan()]

    assert_bit_equal(
        rounding.rounded_without_bias(values.float(), dtype, "a").view(torch.int16), values.view(torch.int16)
    )
    assert not rounding.rounded_without_bias(torch.tensor([3.4e38, torch.nan] * 99), dtype, "a").isfinite().any()


def test_the_bits_depend_on_the_name_and_the_position_alone(monkeypatch):
    weight = torch.randn(37, 51, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(rounding, "_PERIOD", 61)
    first = rounding.rounded_without_bias(weight, torch.bfloat16, "a")

    assert_bit_equal(rounding.rounded_without_bias(weight[:20], torch.bfloat16, "a"), first[:20])
    assert_bit_equal(rounding.rounded_without_bias(weight.T.contiguous().T, torch.bfloat16, "a"), first)
    assert not torch.equal(rounding.rounded_without_bias(weight, torch.bfloat16, "b"), first)


@pytest.mark.sweep(ci="True")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_small_changes_survive_a_bf16_export_with_the_same_bits_by_any_way(has_adapter, tmp_path):
    tiny_model("llama", hidden_size=256, intermediate_size=512).bfloat16().save_pretrained(tmp_path / "model")
    config = job_config(tmp_path, tmp_path / "model", token_rows(28)) | {"optimizer": {"name": "adamw", "lr": 2e-5}}
    job = train(
        with_lora(config) if has_adapter else config, "optimizer.lr=2e-4" if has_adapter else "seed=17", ranks=2
    )
    assert export(job.folder, "--out", tmp_path / "again", "--max-shard-size", 1e-3) == 0
    assert export(job.folder, "--out", tmp_path / "exact", "--dtype", "fp32") == 0

    source, rounded, exact = (
        torch.cat([tensor.float().flatten() for _, tensor in sorted(stored_tensors(folder).items())])
        for folder in (tmp_path / "model", job.folder / "hf", tmp_path / "exact")
    )

    def share_kept(weights):
        return ((weights - source) @ (exact - source) / (exact - source).square().sum()).item()

    assert share_kept(exact.bfloat16().float()) < 0.6
    assert share_kept(rounded) == pytest.approx(1, abs=0.03)
    assert_bit_equal(rounded[exact == source], source[exact == source])
    assert_bit_equal(stored_tensors(tmp_path / "again"), stored_tensors(job.folder / "hf"))


def test_a_bf16_run_exports_the_weights_that_it_computed_with(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "model")
    job = train_until(None, job_config(tmp_path, tmp_path / "model"), "precision=amp_bf16")
    assert export(job.folder, "--out", tmp_path / "again") == 0

    for folder in (job.folder / "hf", tmp_path / "again"):
        exported = {f"model.{name}": tensor for name, tensor in stored_tensors(folder).items()}
        assert_bit_equal(exported, {name: weight.bfloat16() for name, weight in job.probe.last.items()})


def _merged_on(device):
    generator = torch.Generator().manual_seed(0)
    base, up, down = (torch.randn(shape, generator=generator) for shape in [(4100, 4100), (4100, 16), (16, 4100)])
    merged = merging._with_product(base.bfloat16().to(device), up.to(device), (down * 1e-4).double().to(device))
    return [rounding.rounded_without_bias(merged, dtype, "name") for dtype in NARROW]


@pytest.mark.gpu
def test_a_gpu_merges_and_rounds_to_the_same_bits_as_a_cpu():
    assert_bit_equal(run_ranks(1, _merged_on, "cuda", gpu=True)[0], _merged_on("cpu"))
