"""An export is its source, with only what training changed."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import llmft
from tests.export.test_export import stored_tensors
from tests.model.lora.test_lora import INPUT_IDS, LORA, Observed, assert_gives_the_live_logits, with_lora
from tests.support import ROOT
from tests.support.jobs import export, job_config, train
from tests.support.models import CHATML, needs_current, save_with_tokenizer, tiny_model, tiny_tokenizer
from tests.support.multimodal import FAMILIES, save_multimodal
from tests.support.reference import load_plain
from tests.support.resuming import assert_bit_equal
from tests.support.talking import ROWS

STOCK = ROOT / ".venv-stock/bin/python"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tower_in(tensors):
    return {name: tensors[name] for name in tensors if any(part in name for part in ("vis", "mtp", "multi_modal"))}


def tower_of(folder):
    return tower_in(stored_tensors(folder))


def load_for_text(folder):
    is_causal = type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return load_plain(folder) if is_causal else load_whole(folder)


def load_whole(folder):
    auto = transformers.AutoModelForImageTextToText
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def assert_is_its_source(folder, source):
    ours, theirs = stored_tensors(folder), stored_tensors(source)
    assert {name: (ours[name].shape, ours[name].dtype) for name in ours} == {
        name: (theirs[name].shape, theirs[name].dtype) for name in theirs
    }
    assert len(tower_of(source)) > 5
    assert_bit_equal(tower_of(folder), tower_of(source))
    kept = {
        name: content
        for name, content in files_of(source).items()
        if name not in ("model.safetensors", "generation_config.json")
    }
    assert {name: (folder / name).read_bytes() for name in kept} == kept
    assert type(transformers.AutoProcessor.from_pretrained(folder)) is type(
        transformers.AutoProcessor.from_pretrained(source)
    )


@pytest.mark.sweep(ci="qwen3_5")
@needs_current
@pytest.mark.parametrize("family", FAMILIES)
def test_a_multimodal_model_tuned_on_text_keeps_its_towers_even_once_its_source_is_gone(family, tmp_path):
    source = save_multimodal(family, tmp_path / "model")
    config = job_config(tmp_path, source, ROWS) | {"optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0.1}}
    job = train(config, ranks=2, recipe=Observed)

    assert_is_its_source(job.folder / "hf", source)
    assert_gives_the_live_logits(load_whole(job.folder / "hf"), job)
    assert_gives_the_live_logits(load_for_text(job.folder / "hf"), job)
    assert not tower_in(job.probe["first"])
    shutil.rmtree(source)
    assert export(job.folder, "--out", tmp_path / "out") == 0
    assert files_of(tmp_path / "out") == files_of(job.folder / "hf")


@pytest.mark.sweep
@needs_current
@pytest.mark.filterwarnings(
    "ignore:.*(tie_word_embeddings|unexpected adapter keys|rank_pattern)", "error:.*missing adapter keys"
)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("gemma3", {"target_modules": ["q_proj", "fc1"], "exclude_modules": ["vision_tower", "out_proj"]}),
        (
            "qwen3_5",
            {"target_modules": r"model\.layers\.1\..*_proj", "rank_pattern": {"model.layers.1.mlp.up_proj": 2}},
        ),
        (
            "qwen3_5",
            {"target_modules": ["up_proj"], "layers_to_transform": [0], "modules_to_save": ["model.norm", "lm_head"]},
        ),
    ],
)
def test_a_multimodal_models_adapter_gives_the_trained_logits_merged_or_not(family, settings, tmp_path):
    source = save_multimodal(family, tmp_path / "model")
    job = train(with_lora(job_config(tmp_path, source, ROWS), **settings), recipe=Observed)

    assert not tower_in(job.probe["first"])
    assert (load_for_text(source)(input_ids=INPUT_IDS).logits - job.probe["logits"]).abs().max() > 0.01
    assert_is_its_source(job.folder / "hf", source)
    assert_gives_the_live_logits(load_whole(job.folder / "hf"), job)
    assert export(job.folder, "--out", tmp_path / "merged") == 0
    assert files_of(tmp_path / "merged") == files_of(job.folder / "hf")
    assert export(job.folder, "--out", tmp_path / "adapter", "--no-merge-adapter") == 0
    assert_gives_the_live_logits(peft.PeftModel.from_pretrained(load_whole(source), tmp_path / "adapter"), job)
    assert_gives_the_live_logits(peft.PeftModel.from_pretrained(load_for_text(source), tmp_path / "adapter"), job)
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "adapter").image_processor


@pytest.mark.sweep
@needs_current
@pytest.mark.parametrize(("dtype", "quantization"), [(torch.float32, None), (torch.float16, "nf4")])
def test_what_a_frozen_base_only_rounds_keeps_the_sources_bits(dtype, quantization, tmp_path):
    source = save_multimodal("gemma3", tmp_path / "model", dtype)
    job = train(with_lora(job_config(tmp_path, source, ROWS), quantization), "precision=amp_bf16")

    assert_is_its_source(job.folder / "hf", source)
    embedding = next(name for name in stored_tensors(source) if "embed_tokens" in name)
    assert_bit_equal(stored_tensors(job.folder / "hf")[embedding], stored_tensors(source)[embedding])


def test_each_tensor_keeps_its_name_and_type_and_only_a_models_own_files_come_along(tmp_path):
    source = save_with_tokenizer("gpt2", tmp_path / "model")
    tensors = {
        name.removeprefix("transformer."): tensor.clone() if "ln_" in name else tensor.bfloat16()
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    (source / "generation_config.json").write_text("")
    unused = {"v_head.weight": torch.ones(1, 32), "h.2.mlp.c_fc.bias": torch.ones(128)}
    save_file(tensors | unused, source / "model.safetensors", {"format": "pt"})
    carried = ["LICENSE.txt", "NOTICE", "USE_POLICY.md", "tokenizer.model.v3"]
    for name in [*carried, "pytorch_model.bin", "model.gguf", "rows.jsonl", "trainer_state.json", ".env", "train.py"]:
        (source / name).write_text(name)
    job = train(
        job_config(tmp_path, source, ROWS), "model.allow_unused_weights=true", "model.config_overrides.attn_pdrop=0.1"
    )

    exported = stored_tensors(job.folder / "hf")
    assert_bit_equal({name: exported.pop(name) for name in unused}, unused)
    assert {name: exported[name].dtype for name in exported} == {name: tensors[name].dtype for name in tensors}
    usual = ["README.md", "config.json", "generation_config.json", "model.safetensors"]
    assert json.loads((job.folder / "hf/generation_config.json").read_text())
    assert {name for name in files_of(job.folder / "hf") if "token" not in name} == {*usual, *carried[:3]}
    assert (job.folder / "hf/tokenizer.model.v3").exists()


def test_layers_that_an_override_cuts_off_are_not_exported(tmp_path, saved_model):
    overrides = "model.config_overrides.num_hidden_layers=1", "model.allow_unused_weights=true"
    job = train(job_config(tmp_path, saved_model("llama")), *overrides)

    assert [name for name in stored_tensors(job.folder / "hf") if "layers.1" in name] == []
    assert len(load_plain(job.folder / "hf").model.layers) == 1


@pytest.fixture
def older_source(tmp_path):
    """As transformers 4 spells a model."""
    source = save_with_tokenizer("llama", tmp_path / "model")
    values = json.loads((source / "config.json").read_text())
    values = {key: values[key] for key in values.keys() - {"rope_parameters", "dtype"}}
    (source / "config.json").write_text(json.dumps(values | {"rope_theta": 1e5, "torch_dtype": "float32"}))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages }}"}))
    return source


def test_a_change_is_written_in_the_sources_own_spelling(older_source, tmp_path):
    lender = tiny_tokenizer(chat_template=CHATML.replace("<|im_end|>", "<|end|>"))
    lender.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    lender.save_pretrained(tmp_path / "lender")
    scaling = {"rope_type": "linear", "factor": 2.0}
    config = job_config(tmp_path, older_source, ROWS)
    config["model"]["config_overrides"] = {"rope_scaling": scaling}
    config["tokenizer"] = {"chat_template": str(tmp_path / "lender"), "kwargs": {"pad_token": "<unk>"}}
    job = train(config, "export.dtype=bf16")

    def changes(name):
        before, after = (json.loads((folder / name).read_text()) for folder in (older_source, job.folder / "hf"))
        return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}

    assert changes("config.json") == {"rope_scaling": scaling, "vocab_size": len(lender), "torch_dtype": "bfloat16"}
    assert changes("tokenizer_config.json") == {"chat_template": lender.chat_template, "pad_token": "<unk>"}
    assert changes("generation_config.json") == {"eos_token_id": [2, len(lender) - 1]}
    assert transformers.AutoTokenizer.from_pretrained(job.folder / "hf").get_vocab() == lender.get_vocab()


def test_what_a_subclass_changes_is_exported_too(older_source, tmp_path):
    job = train(job_config(tmp_path, older_source, ROWS), "tokenizer.chat_template=none", recipe=Changing)

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.folder / "hf")
    assert (tokenizer.chat_template, tokenizer.eos_token) == (None, "<|im_end|>")
    assert load_plain(job.folder / "hf").config.attention_dropout == 0.25


class Changing(llmft.Recipe):
    def build_tokenizer(self):
        tokenizer = super().build_tokenizer()
        tokenizer.eos_token = "<|im_end|>"
        return tokenizer

    def build_model(self):
        model = super().build_model()
        model.config.attention_dropout = 0.25
        return model


def test_an_untied_head_is_added_under_names_that_both_stacks_load(tmp_path):
    tiny_model("gpt2").transformer.save_pretrained(tmp_path / "model")
    config = with_lora(job_config(tmp_path, tmp_path / "model"), modules_to_save=["lm_head"])
    job = train(config, recipe=Observed)

    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)


class LosesItsSource(llmft.Recipe):
    def build_trainer(self):
        trainer = super().build_trainer()
        shutil.rmtree(self.config.model.pretrained_model_name_or_path)
        return trainer


@needs_current
def test_a_source_that_is_deleted_during_the_run_costs_nothing(tmp_path):
    source = save_multimodal("qwen3_5", tmp_path / "model")
    shutil.copytree(source, tmp_path / "copy")
    config = job_config(tmp_path, source, ROWS) | {"save_interval": "never"}
    config["model"]["peft_config"] = LORA

    assert_is_its_source(train(config, recipe=LosesItsSource).folder / "hf", tmp_path / "copy")


_LOSS = """
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
chat = [{"role": "user", "content": "Count. " * 60}, {"role": "assistant", "content": "One, two, three."}]
ids = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False), return_tensors="pt").input_ids
print(transformers.__version__[0], model(ids, labels=ids).loss.item())
"""


@pytest.mark.slow
@needs_current
@pytest.mark.skipif(not STOCK.exists(), reason="needs the stock stack, which `make test-stock` sets up")
@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "SmolLM2-135M"])
def test_transformers_4_and_5_read_an_export_as_the_same_model(name, tmp_path):
    config = job_config(tmp_path, f"HuggingFaceTB/{name}", ROWS[:2]) | {"save_interval": "never"}
    borrowing = ["tokenizer.chat_template=HuggingFaceTB/SmolLM2-135M-Instruct"] * (name == "SmolLM2-135M")
    folder = train(config, "optimizer.lr=1e-3", *borrowing, recipe=llmft.Recipe).folder / "hf"

    outputs = (subprocess.check_output([python, "-c", _LOSS, folder], text=True) for python in (STOCK, sys.executable))
    (older, older_loss), (newer, newer_loss) = map(str.split, outputs)

    assert (older, newer) == ("4", "5")
    assert float(older_loss) == pytest.approx(float(newer_loss), rel=1e-5)
