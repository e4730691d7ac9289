"""LoRA and QLoRA, against plain peft."""

import json
import shutil

import composer
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from llmft.checkpoint.read_shards import read_index
from llmft.runtime import ConfigError
from llmft.sharding.apply import reshard
from llmft.sharding.experts import give_idle_experts_gradients
from tests.support.jobs import LR, RecordingRecipe, batches_of, export, job_config, token_rows, train, whole
from tests.support.models import CHATML, tiny_model, tiny_tokenizer
from tests.support.reference import load_plain, nf4_rounded, plain_steps, relative_distance
from tests.support.resuming import assert_bit_equal, assert_same_records, resumable_config, train_until

LORA = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
INPUT_IDS = torch.arange(5, 25).unsqueeze(0)


def with_lora(config, quantization=None, **settings):
    config["model"] |= {"peft_config": LORA | settings, "quantization": quantization}
    return config


class Observed(RecordingRecipe):
    """`probe` has the weights that training starts from, and the logits that it ends with."""

    def build_callbacks(self):
        probe = self.probe = {}

        class Observe(composer.Callback):
            def fit_start(self, state, logger):
                weights = state.model.model.named_parameters()
                probe["first"] = {name: whole(weight) for name, weight in weights if weight.requires_grad}

            def fit_end(self, state, logger):
                with torch.no_grad():
                    batch = {"input_ids": state.device.tensor_to_device(INPUT_IDS)}
                    probe["logits"] = state.model.eval()(batch)["logits"].cpu()
                reshard(state.model)

        return [*super().build_callbacks(), Observe()]


def plain_peft_steps(base, job, settings):
    """From the job's own first weights, since those are random."""
    model = peft.get_peft_model(base, peft.LoraConfig(**LORA | settings)).get_base_model().train()
    names = {
        name: name.replace(".modules_to_save.default", "") for name, w in model.named_parameters() if w.requires_grad
    }
    assert sorted(names.values()) == sorted(job.probe["first"])
    model.load_state_dict({name: job.probe["first"][ours] for name, ours in names.items()}, strict=False)
    steps = plain_steps(model, batches_of(token_rows()), torch.optim.SGD(map(model.get_parameter, names), LR))
    for record, gradients, plain in zip(job.steps, job.gradients, steps, strict=True):
        assert record["loss"] == pytest.approx(plain["loss"], rel=0, abs=1e-5)
        assert relative_distance(gradients, {ours: plain["gradients"][name] for name, ours in names.items()}) < 1e-5


def assert_gives_the_live_logits(model, job):
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(input_ids=INPUT_IDS).logits, job.probe["logits"], rtol=0, atol=2e-5)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("family", "ranks", "settings", "overrides"),
    [
        ("llama", 2, {}, ["fsdp_config.activation_checkpointing=true"]),
        ("gpt2", 1, {"bias": "all", "use_rslora": True}, []),
        ("llama", 3, {"modules_to_save": ["lm_head", "norm"]}, ["fsdp_config.offload=cpu"]),
        ("opt", 2, {"target_modules": ["embed_tokens", "lm_head", "fc1"], "rank_pattern": {"fc1": 2}}, []),
        ("gpt_neox", 2, {"layers_to_transform": [1], "target_modules": ["dense"], "bias": "lora_only"}, []),
    ],
)
@pytest.mark.sweep
def test_lora_equals_plain_peft_and_both_exports_give_its_logits(
    family, ranks, settings, overrides, saved_model, tmp_path
):
    config = with_lora(job_config(tmp_path, saved_model(family)), **settings)
    job = train(config, "device_train_microbatch_tokens=48", *overrides, ranks=ranks, recipe=Observed)

    plain_peft_steps(load_plain(saved_model(family)), job, settings)
    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)
    assert export(job.folder, "--out", tmp_path / "adapter", "--no-merge-adapter") == 0
    assert_gives_the_live_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), job)
    assert job.fast_paths.fused_loss == ("lm_head" not in settings.get("target_modules", []))


@pytest.mark.parametrize("quantization", [None, "nf4"])
@pytest.mark.sweep
def test_lora_resumes_exactly_from_two_ranks_on_three(quantization, saved_model, tmp_path):
    config = with_lora(resumable_config(tmp_path, saved_model("llama")), quantization)
    unbroken = train_until(None, config, f"save_folder={tmp_path / 'unbroken'}")
    first = train_until(4, config, ranks=2)
    stored = read_index(first.folder / "checkpoints/ba4/.metadata").state_dict_metadata
    with pytest.raises(
        ConfigError, match=r"differs in model\.peft_config\.lora_alpha \(was 8, is 16\);.* anew in another"
    ):
        train_until(None, config, "model.peft_config.lora_alpha=16")
    second = train_until(None, config, ranks=3)

    assert all("lora_" in name for name in stored)
    assert_bit_equal(second.probe.first, first.probe.last)
    assert_same_records(second.records, unbroken.records)


@pytest.mark.sweep(quick="llama-1")
@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("llama", 2), ("gpt2", 3), ("falcon", 1)])
def test_qlora_equals_plain_peft_on_a_rounded_base(family, ranks, tmp_path):
    # Rows of one and a half blocks.
    tiny_model(family, hidden_size=96).save_pretrained(tmp_path / "model")
    job = train(with_lora(job_config(tmp_path, tmp_path / "model"), "nf4"), ranks=ranks, recipe=Observed)

    base = load_plain(tmp_path / "model")
    for layer in base.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = nf4_rounded(layer.weight.data)
        elif isinstance(layer, transformers.Conv1D):
            layer.weight.data = nf4_rounded(layer.weight.data.T).T
    plain_peft_steps(base, job, {})
    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)


@pytest.mark.sweep(ci="nf4")
@pytest.mark.parametrize(("precision", "quantization"), [("fp32", None), ("amp_bf16", "nf4")])
def test_a_checkpoint_merges_as_the_run_did_and_only_into_its_own_base(precision, quantization, tmp_path, capfd):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    job = train(with_lora(job_config(tmp_path, tmp_path / "model"), quantization), f"precision={precision}", ranks=2)
    shutil.move(tmp_path / "model", tmp_path / "moved")
    tiny_model("llama", initializer_range=0.1).save_pretrained(tmp_path / "other")

    assert export(job.folder, "--out", tmp_path / "out") == 2
    assert export(job.folder, "--out", tmp_path / "out", "--base", tmp_path / "other") == 2
    assert export(job.folder, "--out", tmp_path / "out", "--base", tmp_path / "moved") == 0
    assert_bit_equal(load_file(tmp_path / "out/model.safetensors"), load_file(job.folder / "hf/model.safetensors"))
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "out" / name).read_text()) == json.loads((job.folder / "hf" / name).read_text())


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_borrowed_templates_new_tokens_train_and_survive_both_exports(family, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_model(family, vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    lender = tiny_tokenizer(chat_template=CHATML.replace("<|im_start|>", "<|turn|>").replace("<|im_end|>", "<|end|>"))
    lender.add_special_tokens({"additional_special_tokens": ["<|turn|>", "<|end|>"]})
    lender.save_pretrained(tmp_path / "lender")
    config = with_lora(job_config(tmp_path, tmp_path / "model", [{"prompt": "say", "response": "hello"}] * 21))
    job = train(config, f"tokenizer.chat_template={tmp_path / 'lender'}", ranks=2, recipe=Observed)

    merged = load_plain(job.folder / "hf")
    first = next(weight for name, weight in job.probe["first"].items() if "embed" in name)
    assert len(first) == 2
    assert (merged.get_input_embeddings().weight[-2:] != first[-2:]).any(1).all()
    assert (merged.get_output_embeddings().weight is merged.get_input_embeddings().weight) == (family == "llama")
    assert_gives_the_live_logits(merged, job)
    assert export(job.folder, "--out", tmp_path / "adapter", "--no-merge-adapter") == 0
    assert_gives_the_live_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), job)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"target_modules": ["q_proj", "v_porj"]}, "target_modules: .* no module v_porj; did you mean v_proj"),
        ("llama", {"modules_to_save": ["classifier"]}, "modules_to_save: .* no module classifier"),
        ("llama", {"target_modules": "q_proj("}, "peft_config: .*linear layers are q_proj"),
        ("mamba", {}, "peft_config: .*incompatible with Mamba"),
        pytest.param(
            "mamba",
            {"target_modules": ["x_proj", "dt_proj"]},
            "never calls dt_proj, so",
            marks=pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 calls it"),
        ),
        ("opt", {"target_modules": ["embed_positions"]}, "embed_positions is no linear layer or plain embedding"),
        ("llama", {"rank_pattern": {"q_proj": 2, "lm_head": 2}}, "rank_pattern: no module .* is named lm_head"),
        ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [0, 9]}, "no layer 9 has"),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "tied adapters cannot be"),
        ("gpt_neox", {"modules_to_save": ["embed_in"], "ensure_weight_tying": True}, "peft does not tie"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(family, settings, message, saved_model, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(with_lora(job_config(tmp_path, saved_model(family)), **settings), ranks=2)


def test_starting_from_an_adapter_of_another_scale_is_announced(saved_model, tmp_path):
    config = with_lora(job_config(tmp_path, saved_model("llama")))
    anew = [f"load_path={train(config).folder}", "load_weights_only=true", f"save_folder={tmp_path / 'next'}"]
    job = train(config, *anew, "model.peft_config.lora_alpha=16")

    assert "differs from the adapter's in model.peft_config.lora_alpha (was 8, is 16)" in job.output


def test_an_adapters_dictionaries_are_not_taken_for_experts():
    block = tiny_model("llama").model.layers[0]
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["up_proj"]), block)
    unused = block.spare = torch.nn.Linear(2, 2)

    def unused_gets_a_gradient():
        give_idle_experts_gradients(block)
        block.forward = block.mlp.forward
        block(torch.ones(1, block.hidden_size)).sum().backward()
        return unused.weight.grad is not None

    assert not unused_gets_a_gradient()
    block.experts = torch.nn.ModuleList([unused])
    assert unused_gets_a_gradient()
