"""`amp_fp8`, which a CPU emulates."""

import copy
import importlib.util
import itertools
import sys
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

from llmft.kernels import float8_casts
from llmft.model.checks.kernels import check_float8_casts
from llmft.model.checks.layer_kinds import layers_for_kernels
from llmft.model.checks.probe import CheckFailed
from llmft.model.forward.layer_kernels import put_on_kernels
from llmft.model.lora import fused_layer
from llmft.model.lora.fused_layer import finding_siblings, fuse_adapters
from llmft.runtime import ConfigError, compat
from tests.model.forward.test_layer_kernels import with_adapter
from tests.model.lora.test_lora import with_lora
from tests.support.jobs import LR, RecordingRecipe, batches_of, job_config, token_rows, train, write_rows
from tests.support.models import tiny_config
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_steps, relative_distance
from tests.support.saving import saving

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


class GatedMlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(512, 512, bias=False) for _ in range(3))

    def forward(self, states):
        return self.down(torch.nn.functional.silu(self.gate(states)) * self.up(states))


@needs_torchao
def test_a_compiled_block_keeps_no_more_for_backward_than_in_bf16():
    from llmft.model.float8 import train_in_float8

    def kept_bytes(block):
        kept, rows = {}, torch.randn(48, 512, dtype=torch.bfloat16, requires_grad=True)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: kept.setdefault(id(each), each), lambda x: x)
        with compat.compiler_settings(48), torch.autocast("cpu", torch.bfloat16), hooks:
            torch.compile(block, backend="aot_eager", fullgraph=True)(rows)
        return sum(each.nbytes for each in kept.values() if 48 in each.shape)

    train_in_float8([block := GatedMlp()], torch.device("cpu"))

    # The input, the gate and what it multiplies.
    assert kept_bytes(block) <= kept_bytes(GatedMlp()) == 3 * 48 * 512 * 2


class ThreeReaders(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.wider = (torch.nn.Linear(512, width, bias=False) for width in (512, 48, 1040))

    def forward(self, states):
        return torch.cat([self.wide(states), self.narrow(states), self.wider(states)], -1)


def _adapted(kind, device):
    """In fp32, and fused on a base in fp8."""
    from llmft.model.float8 import train_in_float8

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1040, "num_attention_heads": 8}
    layer = LlamaMLP(transformers.LlamaConfig(**sizes)) if kind == "mlp" else ThreeReaders()
    exact = with_adapter(layer).to(device, torch.bfloat16)
    train_in_float8([ours := copy.deepcopy(exact)], torch.device(device))
    with finding_siblings([ours]), torch.no_grad():
        ours(torch.randn(2, 512).to(device, torch.bfloat16))
    put_on_kernels(layers_for_kernels(ours))
    fuse_adapters(ours)
    return exact.float(), ours


def _errors_on_a_frozen_base(kind, device, compiles):
    exact, ours = _adapted(kind, device)
    # Under one scale for all, the quiet tokens would round to zero.
    loudness = torch.logspace(-8, 0, 75, device=device)[:, None]
    rows, direction = (torch.randn(75, 512, device=device) * loudness).bfloat16(), None
    results = []
    for model, states in ((exact, rows.float()), (torch.compile(ours, fullgraph=True) if compiles else ours, rows)):
        output = model(states.requires_grad_())
        direction = torch.randn_like(output) * loudness if direction is None else direction
        leaves = [states, *(weight for weight in model.parameters() if weight.requires_grad)]
        results.append([output, *torch.autograd.grad(output, leaves, direction.to(output))])
    by_token = [((a - b).norm(dim=1) / b.norm(dim=1)).tolist() for b, a, _ in zip(*results, range(2), strict=False)]
    whole = [relative_distance({0: a.float()}, {0: b}) for b, a in zip(*results, strict=True)]
    with torch.no_grad():
        return list(itertools.chain(*by_token)), whole, relative_distance({0: ours(rows).float()}, {0: results[0][0]})


@needs_torchao
@pytest.mark.parametrize(
    ("kind", "gpu", "compiles"),
    [
        ("readers", False, False),
        *(pytest.param(*case, marks=pytest.mark.gpu) for case in itertools.product(["readers", "mlp"], [True], [0, 1])),
    ],
)
def test_on_a_frozen_base_each_token_is_right_to_fp8s_rounding_and_evaluation_to_bf16s(kind, gpu, compiles):
    [errors] = run_ranks(1, _errors_on_a_frozen_base, kind, "cuda" if gpu else "cpu", compiles, gpu=gpu)
    by_token, whole, in_evaluation = errors

    assert 0.015 < min(by_token) <= max(by_token + whole) < 0.1
    assert in_evaluation < 0.01


@needs_torchao
def test_on_a_frozen_base_a_token_is_rounded_alike_in_any_microbatch():
    _, model = _adapted("readers", "cpu")
    rows = torch.randn(32, 512, dtype=torch.bfloat16)

    assert torch.equal(model(rows)[:16], model(torch.cat([rows[:16], 77 * rows[16:]]))[:16])


@needs_torchao
@pytest.mark.parametrize("edit", [lambda weight: weight.mul_(50), lambda weight: weight.data.mul_(1.9)])
def test_a_kept_scale_stays_right_when_the_base_is_edited(edit):
    (exact, ours), rows = _adapted("readers", "cpu"), torch.randn(32, 512, dtype=torch.bfloat16)
    with mock.patch.object(fused_layer, "shared_scale", wraps=fused_layer.shared_scale) as measured:
        assert torch.equal(ours(rows), ours(rows))
    assert measured.call_count == 1

    with torch.no_grad():
        for model in (exact, ours):
            edit(model.wider.base_layer.weight)
    assert relative_distance({0: ours(rows).float()}, {0: exact(rows.float())}) < 0.05


@needs_torchao
@pytest.mark.gpu
@pytest.mark.parametrize(("recomputed", "ranks"), [(0, 1), (1, 2)])
def test_an_adapter_on_every_layer_needs_no_compiler(recomputed, ranks, config, tmp_path):
    config = with_lora(config, target_modules="all-linear", init_lora_weights=False)
    job = train(config, FP8, recipe=saving(recomputed=recomputed), ranks=ranks, gpu=True)
    exact = train(config, "precision=fp32", f"save_folder={tmp_path / 'exact'}")

    assert job.fast_paths.description.endswith("layer kernels; not compiled (it would not repay its time)")
    assert "cost more" not in job.output
    assert 0.02 < relative_distance(job.gradients[0], exact.gradients[0]) < 0.15


@pytest.mark.parametrize("name", ["cast", "rounded_rows"])
def test_the_start_up_check_catches_a_cast_that_garbles_one_value(name, monkeypatch):
    cast, calls = getattr(float8_casts, name), itertools.count()

    def garbling(*arguments):
        results = cast(*arguments)
        if next(calls) == 0:
            results[0].view(torch.uint8)[5, 3] ^= 1
        return results

    check_float8_casts(torch.device("cpu"))
    monkeypatch.setattr(float8_casts, name, garbling)
    with pytest.raises(CheckFailed, match="our fp8 casts differ"):
        check_float8_casts(torch.device("cpu"))


def _casts_equal_torchs():
    def assert_same(actual, expected):
        for ours, theirs in zip(actual, expected, strict=True):
            torch.testing.assert_close(ours.float().cpu(), theirs.float(), rtol=0, atol=0, equal_nan=True)

    torch.manual_seed(0)
    for widths in [(16,), (4096, 1024, 1024), (14_336, 14_336)]:
        parts = [(torch.randn(9, width).exp() * torch.randn(9, width)).bfloat16() for width in widths]
        for part in parts:
            part[4] = 0
        ours, theirs = (float8_casts.rounded_rows([part.to(place) for part in parts]) for place in ("cuda", "cpu"))
        assert_same(ours[:2], theirs[:2])
    for fault in (torch.nan, torch.inf):
        values, units, _ = float8_casts.rounded_rows([torch.tensor([[1.0] * 15 + [fault]]).cuda().bfloat16()])
        assert not (values.float() * units).isfinite().all()
    cast, scale = float8_casts.cast, torch.tensor(100.0)
    values = torch.randn(272, 144).exp() * torch.randn(272, 144)
    values[3, 5] = torch.nan
    for source, dtype in itertools.product((values, values.bfloat16()), (torch.float8_e4m3fn, torch.float8_e5m2)):
        for wanted in ((True, True), (True, False), (False, True)):
            assert_same(cast(source.cuda(), scale.cuda(), dtype, *wanted), cast(source, scale, dtype, *wanted))
    return True


@pytest.mark.gpu
def test_the_cast_kernels_give_torchs_own_bits():
    assert run_ranks(1, _casts_equal_torchs, gpu=True) == [True]


class WithoutTorchao(RecordingRecipe):
    def __init__(self, config):
        sys.modules["torchao"] = None
        super().__init__(config)


def test_without_torchao_it_is_refused_with_the_command_that_installs_it(saved_model, tmp_path):
    with pytest.raises(ConfigError, match=r"^precision: amp_fp8 .*pip install"):
        train(job_config(tmp_path, saved_model("llama")), FP8, recipe=WithoutTorchao)
