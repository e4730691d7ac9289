"""Sources that are published quantized. The files of FP8 and MXFP4 are written here, from the formats' definitions."""

import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llmft import ConfigError
from llmft.config import ModelConfig
from llmft.model.loading.architecture import load_architecture
from llmft.model.loading.quantized import split_quantized
from tests.export.test_source import files_of
from tests.model.lora.test_lora import INPUT_IDS, Observed, assert_gives_the_live_logits, plain_peft_steps, with_lora
from tests.model.test_mapped_loading import peak_of_loading
from tests.support.jobs import batches_of, export, job_config, token_rows, train
from tests.support.models import needs_current, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_loss, relative_distance

pytestmark = needs_current
BLOCK = 8
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# As a head for speculative decoding is, which no class of transformers' loads.
SPARE = "mtp.up_proj.weight"


def _as_fp8(name, weight):
    blocks = weight.float().unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    stored = {name: codes.view(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
    return stored, (codes.float() * scales).view(weight.shape)


def _as_mxfp4(name, stack):
    experts, inputs, outputs = stack.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
    values = torch.cat([FP4, -FP4])[codes.long()] * 2.0 ** (scales.unsqueeze(-1) - 127.0)
    return {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": scales}, values.flatten(2).mT


def _save(model, folder, settings, quantize, is_quantized, extra):
    """Beside it, `decoded` is a plain model with the same values."""
    for path in (folder / "model", folder / "decoded"):
        model.bfloat16().save_pretrained(path)
    stored, plain = {}, {}
    for name, weight in (load_file(folder / "model/model.safetensors") | extra).items():
        parts, values = quantize(name, weight) if is_quantized(name) else ({name: weight}, weight)
        stored, plain[name] = stored | parts, values.float().contiguous()
    for path, tensors in (("model", stored), ("decoded", plain)):
        save_file(
            {name: tensors[name].clone() for name in tensors}, folder / path / "model.safetensors", {"format": "pt"}
        )
    config = json.loads((folder / "model/config.json").read_text())
    (folder / "model/config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def fp8(folder, family="qwen3", **sizes):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    spare = {SPARE: torch.randn(16, 24)}
    _save(tiny_model(family, **sizes), folder, settings, _as_fp8, lambda name: name.endswith("_proj.weight"), spare)


def fp8_experts(folder, **sizes):
    fp8(folder, "qwen3_moe", **sizes)


def mxfp4(folder, **sizes):
    model, settings = tiny_model("gpt_oss", **{"intermediate_size": 64} | sizes), {"quant_method": "mxfp4"}
    _save(model, folder, settings, _as_mxfp4, lambda name: name.endswith("_proj"), {})


def bitsandbytes(folder, **sizes):
    functional = pytest.importorskip("bitsandbytes").functional

    def quantize(name, weight):
        codes, state = functional.quantize_4bit(weight.bfloat16(), quant_type="nf4", compress_statistics=True)
        parts = {f"{name}.{key}": part for key, part in state.as_dict(packed=True).items()}
        return {name: codes} | parts, functional.dequantize_4bit(codes, state)

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model, spare = (
        tiny_model("qwen2", **{"hidden_size": 64, "intermediate_size": 64} | sizes),
        {SPARE: torch.randn(16, 64)},
    )
    _save(model, folder, settings.to_dict(), quantize, lambda name: name.endswith("_proj.weight"), spare)


@pytest.mark.sweep(ci="mxfp4-True")
@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("save", [fp8, fp8_experts, mxfp4, bitsandbytes])
def test_it_starts_from_its_decoded_weights_and_exports_as_bf16(save, adapts, tmp_path):
    save(tmp_path)
    config = job_config(tmp_path, tmp_path / "model")
    job = train(with_lora(config) if adapts else config, "model.allow_unused_weights=true", ranks=2, recipe=Observed)

    plain = load_plain(tmp_path / "decoded")
    assert job.steps[0]["loss"] == pytest.approx(plain_loss(plain, batches_of(token_rows())[0])[0].item(), abs=1e-5)
    assert adapts or job.probe["first"].keys() == dict(plain.named_parameters()).keys()
    exported, decoded = (
        load_file(folder / "model.safetensors") for folder in (job.folder / "hf", tmp_path / "decoded")
    )
    assert {name: (each.shape, each.dtype) for name, each in exported.items()} == {
        name: (each.shape, torch.bfloat16) for name, each in decoded.items()
    }
    assert SPARE not in decoded or torch.equal(exported[SPARE], decoded[SPARE].bfloat16())
    assert "quantization_config" not in (job.folder / "hf/config.json").read_text()
    assert relative_distance({0: load_plain(job.folder / "hf")(INPUT_IDS).logits}, {0: job.probe["logits"]}) < 0.03
    assert export(job.folder, "--out", tmp_path / "again") == 0
    assert files_of(tmp_path / "again") == files_of(job.folder / "hf")
    if adapts:
        assert export(job.folder, "--out", tmp_path / "adapter", "--no-merge-adapter") == 0
        adapter = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter")
        assert_gives_the_live_logits(adapter, job)
        assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == str(tmp_path / "model")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}]
)
def test_an_adapter_that_reads_or_trains_decoded_weights_equals_plain_peft(settings, tmp_path):
    fp8(tmp_path)
    config = with_lora(job_config(tmp_path, tmp_path / "model"), **settings)

    job = train(config, "model.allow_unused_weights=true", recipe=Observed)

    plain_peft_steps(load_plain(tmp_path / "decoded"), job, settings)
    assert export(job.folder, "--out", tmp_path / "again") == 0
    assert files_of(tmp_path / "again") == files_of(job.folder / "hf")


def plain_experts(folder, **sizes):
    tiny_model("mixtral", **sizes).bfloat16().save_pretrained(folder / "model")


@pytest.mark.sweep(ci="fp8_experts")
@pytest.mark.parametrize(
    ("save", "inner", "training"),
    [
        (plain_experts, {"intermediate_size": 1024}, "full"),
        (plain_experts, {"intermediate_size": 1024}, "nf4"),
        (fp8, {"intermediate_size": 4096}, "lora"),
        (fp8_experts, {"moe_intermediate_size": 512}, "full"),
        (mxfp4, {"intermediate_size": 1024}, "lora"),
        (bitsandbytes, {"intermediate_size": 4096}, "lora"),
    ],
)
def test_the_host_holds_only_a_few_of_its_blocks_at_a_time(save, inner, training, tmp_path):
    def config_of(folder, **sizes):
        save(folder, **sizes)
        config = job_config(folder, folder / "model") | {"precision": "amp_bf16"}
        config["model"]["allow_unused_weights"] = True
        return config if training == "full" else with_lora(config, "nf4" if training == "nf4" else None)

    config = config_of(tmp_path / "large", hidden_size=256, num_hidden_layers=24, **inner)

    peak, shards, values = run_ranks(2, peak_of_loading, config, config_of(tmp_path / "small"))[0]

    # Held whole, a value would take at least two bytes.
    assert peak - shards < values


def test_scales_that_transformers_passes_over_are_refused_even_if_unused_weights_are_allowed(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}

    def quantize(name, stack):
        return {name: stack.to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((len(stack), 1, 1), 2.0)}, stack

    _save(tiny_model("gpt_oss"), tmp_path, settings, quantize, lambda name: name.endswith("_proj"), {})

    with pytest.raises(ConfigError, match=r"does not apply .*_scale_inv to its weight; name the unquantized"):
        train(job_config(tmp_path, tmp_path / "model"), "model.allow_unused_weights=true")


def test_each_spelling_of_a_scale_belongs_to_its_weight_and_codes_without_one_are_refused():
    codes, scale = torch.ones(2, 2).to(torch.float8_e4m3fn), torch.ones(())
    tensors = {"a.weight": codes, "a.scale": scale, "b.weight": codes, "b.qscale_weight": scale, "router.scale": scale}

    plain, quantized = split_quantized(tensors)

    assert (list(plain), list(quantized)) == (["router.scale"], ["a.weight", "b.weight"])
    with pytest.raises(ConfigError, match=r"c\.weight is in FP8, and llmft finds no scale"):
        split_quantized({"c.weight": codes, "c.factor": scale})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq"}, "quantized by gptq, and llmft decodes only FP8, .*name the unquantized model"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "quantized by 8-bit bitsandbytes"),
        ({"load_in_4bit": True}, "needs bitsandbytes to be decoded; run `pip install bitsandbytes`"),
    ],
)
def test_one_that_cannot_be_decoded_is_refused_before_its_weights_are_fetched(settings, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    transformers.LlamaConfig(quantization_config=settings).save_pretrained(tmp_path)

    with pytest.raises(ConfigError, match=message):
        load_architecture(ModelConfig(pretrained_model_name_or_path=str(tmp_path)))
