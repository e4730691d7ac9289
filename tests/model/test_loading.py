"""From a folder into shards, and out again."""

import json
import shlex
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import llmft
from llmft import ConfigError
from llmft.config import ModelConfig
from llmft.model.loading.architecture import load_architecture, resolve_max_seq_len
from llmft.training.blueprint import model_class
from tests.support.jobs import assert_equals_plain_loop, job_config, train, whole
from tests.support.models import needs_current, tiny_config, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_loss, relative_distance


def _loaded(config, overrides):
    recipe = llmft.Recipe(llmft.load_config(config, overrides))
    model = recipe.build_model()
    weights_before_sharding = sum(weight.numel() for weight in model.parameters() if not weight.is_meta)
    llmft.apply_fsdp_plan(model, recipe.build_fsdp_plan(model), torch.device("cpu"))
    return {
        "weights_before_sharding": weights_before_sharding,
        "weights": {name: whole(weight) for name, weight in model.model.named_parameters()},
        "buffers": dict(model.model.named_buffers()),
    }


def load_on_ranks(ranks, tmp_path, folder, *overrides):
    return run_ranks(ranks, _loaded, job_config(tmp_path, folder), overrides)


def save_as_old_repository(model, folder, keep_prefix, constants):
    """Two fp16 `.bin` files and their index, with a config that names no dtype."""
    model.config.save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: value for key, value in settings.items() if key != "dtype"}))
    tensors = {
        name: tensor.half() for name, tensor in (model if keep_prefix else model.base_model).state_dict().items()
    }
    tensors |= constants
    files = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "keep_prefix", "constants"),
    [
        ("opt", False, {}),
        ("opt", True, {}),
        ("bloom", False, {}),
        ("codegen", True, {"transformer.h.0.attn.causal_mask": torch.ones(1, 1, 8, 8, dtype=torch.uint8)}),
    ],
)
def test_sharded_fp16_bin_files_train_from_fp32_masters_and_export_as_fp16(family, keep_prefix, constants, tmp_path):
    model = tiny_model(family).half().float()
    model.save_pretrained(tmp_path / "modern")
    save_as_old_repository(model, tmp_path / "old", keep_prefix, constants)
    config = job_config(tmp_path, tmp_path / "old")

    assert_equals_plain_loop(train(config, "export.dtype=float32", ranks=2), tmp_path / "modern")
    exported = train(config, "max_duration=1ba", f"save_folder={tmp_path / 'second'}").folder / "hf"
    assert {tensor.dtype for tensor in load_file(exported / "model.safetensors").values()} == {torch.float16}
    assert transformers.AutoConfig.from_pretrained(exported).dtype == torch.float16


def test_only_rank_zero_loads_weights_and_every_rank_ends_with_fp32_weights_and_buffers(tmp_path):
    model = tiny_model("llama").bfloat16()
    model.save_pretrained(tmp_path / "model")

    loaded = load_on_ranks(3, tmp_path, tmp_path / "model", "precision=amp_bf16")

    assert [rank["weights_before_sharding"] for rank in loaded] == [model.num_parameters(), 0, 0]
    for rank in loaded:
        assert {weight.dtype for weight in rank["weights"].values()} == {torch.float32}
        assert relative_distance(rank["weights"], dict(model.named_parameters())) == 0
        torch.testing.assert_close(rank["buffers"]["model.rotary_emb.inv_freq"], torch.tensor([1, 0.1, 0.01, 0.001]))


def test_random_weights_depend_on_the_seed_and_not_on_the_world_size(tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path / "model")

    def weights(ranks, *overrides):
        return load_on_ranks(ranks, tmp_path, tmp_path / "model" / "config.json", "model.pretrained=false", *overrides)[
            -1
        ]["weights"]

    assert relative_distance(weights(3), weights(1)) == 0
    assert relative_distance(weights(1, "seed=1"), weights(1)) > 0.01


@pytest.mark.sweep
@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 ties whatever the config calls tied")
def test_weights_that_differ_stay_untied_although_the_config_says_tied(tmp_path):
    model = tiny_model("llama", tie_word_embeddings=False)
    model.config.tie_word_embeddings = True
    model.save_pretrained(tmp_path / "model")

    job = train(job_config(tmp_path, tmp_path / "model"), ranks=2)

    assert "lm_head.weight" in job.gradients[0]
    assert_equals_plain_loop(job, tmp_path / "model")
    assert not transformers.AutoConfig.from_pretrained(job.folder / "hf").tie_word_embeddings


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])
def test_the_export_has_the_sources_tensor_names(family, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model(family)), "max_duration=1ba", ranks=2)

    assert (
        load_file(job.folder / "hf" / "model.safetensors").keys()
        == load_file(saved_model(family) / "model.safetensors").keys()
    )


def test_generation_settings_that_transformers_refuses_to_save_are_exported(saved_model, tmp_path):
    shutil.copytree(saved_model("llama"), tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text(
        '{"temperature": 0.6, "do_sample": false, "eos_token_id": 2}'
    )

    job = train(job_config(tmp_path, tmp_path / "model"), "max_duration=1ba")

    assert load_plain(job.folder / "hf").generation_config.temperature == 0.6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "lacks the weights model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, "other shapes than its config for model.norm.weight"),
        ({"model.extra.weight": torch.ones(3)}, "does not use: model.extra.weight; .*allow_unused_weights"),
    ],
)
def test_loading_is_strict_and_fails_on_every_rank(change, message, saved_model, tmp_path):
    shutil.copytree(saved_model("llama"), tmp_path / "model")
    tensors = load_file(saved_model("llama") / "model.safetensors") | change
    save_file(
        {name: t for name, t in tensors.items() if t is not None},
        tmp_path / "model" / "model.safetensors",
        {"format": "pt"},
    )

    with pytest.raises(ConfigError, match=message):
        load_on_ranks(2, tmp_path, tmp_path / "model")


def test_unused_weights_can_be_left_out_on_purpose(saved_model, tmp_path):
    overrides = ["model.config_overrides.num_hidden_layers=1", "model.allow_unused_weights=true"]
    [loaded] = load_on_ranks(1, tmp_path, saved_model("gpt2"), *overrides)

    assert {name.split(".")[2] for name in loaded["weights"] if ".h." in name} == {"0"}


def architecture(folder, **overrides):
    return load_architecture(ModelConfig(pretrained_model_name_or_path=str(folder), config_overrides=overrides))


def test_config_overrides_are_applied_and_checked(saved_model):
    assert architecture(saved_model("gpt2"), attn_pdrop=1, hidden_size=64).n_embd == 64
    with pytest.raises(ConfigError, match=r"did you mean model.config_overrides.attn_pdrop\?"):
        architecture(saved_model("gpt2"), attn_drop=0.0)


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 has one spelling")
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_parameters": {"factor": 8.0}}, (5e5, 8)),
        ({"rope_theta": 1e6, "rope_scaling": {"factor": 8.0}}, (1e6, 8)),
        ({"hidden_size": 64}, (5e5, 2)),
    ],
)
def test_rotary_overrides_hold_in_any_spelling(overrides, expected, tmp_path):
    stored = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    rope = architecture(tmp_path, **overrides).rope_parameters

    assert (rope["rope_type"], rope["rope_theta"], rope["factor"]) == ("linear", *expected)


@pytest.mark.sweep
def test_a_model_that_rescales_its_weights_in_eval_mode_is_exported_as_trained(tmp_path):
    config = transformers.RwkvConfig(vocab_size=131, hidden_size=16, num_hidden_layers=2, rescale_every=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "model")
    settings = ["eval_loader.dataset.path=${train_loader.dataset.path}", "eval_first=true", "optimizer.lr=0"]

    job = train(job_config(tmp_path, tmp_path / "model"), *settings, ranks=2)

    assert relative_distance(load_plain(job.folder / "hf").state_dict(), model.state_dict()) == 0


def test_max_seq_len_keeps_within_the_models_limit():
    assert [resolve_max_seq_len(tiny_config(family), None) for family in ("gpt2", "mpt", "bloom")] == [256, 256, 2048]
    with pytest.raises(ConfigError, match="max_seq_len: 257 is beyond the model's limit of 256"):
        resolve_max_seq_len(tiny_config("opt"), 257)


@needs_current
@pytest.mark.sweep(ci="llama")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_the_overrides_that_the_error_names_stretch_the_positions_and_stay_in_the_export(family, saved_model, tmp_path):
    ids = [3 + at % 100 for at in range(300)]
    config = job_config(tmp_path, saved_model(family), rows := [{"input_ids": ids, "labels": ids}]) | {
        "max_seq_len": 512
    }
    with pytest.raises(ConfigError, match="stretch its rotary positions with") as refusal:
        train(config)
    job = train(config, *shlex.split(str(refusal.value).partition(" with ")[2].removesuffix(".")), "optimizer.lr=0")
    exported, source = load_plain(job.folder / "hf"), load_plain(saved_model(family))

    assert exported.config.max_position_embeddings == 512
    assert job.steps[0]["loss"] == pytest.approx(plain_loss(exported, rows)[0].item(), abs=1e-5)
    assert job.steps[0]["loss"] != pytest.approx(plain_loss(source, rows)[0].item(), abs=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.ViTConfig(), "no causal language model"),
        (transformers.LlamaConfig(quantization_config={"quant_method": "gptq"}), "is quantized"),
    ],
)
def test_a_model_of_another_kind_is_refused(config, message, tmp_path):
    config.save_pretrained(tmp_path)

    with pytest.raises(ConfigError, match=message):
        model_class(ModelConfig(pretrained_model_name_or_path=str(tmp_path)), architecture(tmp_path))
