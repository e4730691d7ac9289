"""LoRA trains the rows of tokens that the base lists but has never learned."""

import json

import peft
import pytest
import torch
import transformers

import llmft
from tests.export.test_export import stored_tensors
from tests.model.lora.test_lora import LORA, Observed, assert_gives_the_live_logits, with_lora
from tests.support.jobs import LR, batches_of, export, job_config, token_rows, train
from tests.support.models import CHATML, tiny_model, tiny_tokenizer
from tests.support.reference import load_plain, plain_steps, relative_distance
from tests.support.resuming import assert_bit_equal, assert_same_records, resumable_config, train_until
from tests.support.shards import with_data, write_mds

UNTRAINED = [7, 8, 9, 20]
needs_the_bias = pytest.mark.skipif(peft.__version__ < "0.22", reason="this peft drops the bias of such a head")


def save_with_untrained_rows(family, folder, ids=UNTRAINED, **overrides):
    """As Llama 3's base has them: one shared row in the head, and zeros in an embedding of its own."""
    model = tiny_model(family, **overrides)
    with torch.no_grad():
        model.get_input_embeddings().weight[ids] = 0
        head = model.get_output_embeddings().weight
        head[ids] = head[30].flip(0)
    model.save_pretrained(folder)
    return folder


def trained_ids(job, tmp_path):
    assert export(job.folder, "--out", tmp_path / "adapter", "--no-merge-adapter") == 0
    return json.loads((tmp_path / "adapter/adapter_config.json").read_text())["trainable_token_indices"]


@pytest.mark.sweep
def test_a_model_learns_to_stop_with_a_reserved_token(tmp_path):
    tokenizer = tiny_tokenizer()
    reserved = [f"<|reserved_{number}|>" for number in range(43)]
    tokenizer.add_tokens(reserved, special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(reserved)
    tokenizer.save_pretrained(save_with_untrained_rows("mistral", tmp_path / "model", ids, vocab_size=len(tokenizer)))
    tokenizer.chat_template = CHATML.replace("<|im_end|>", reserved[7])
    tokenizer.save_pretrained(tmp_path / "lender")
    config = with_lora(job_config(tmp_path, tmp_path / "model", [{"prompt": "Tea?", "response": "Shelf four."}]))
    config |= {"optimizer": {"name": "adamw", "lr": 0.01}, "max_duration": "150ba", "save_interval": "never"}
    job = train(config, f"tokenizer.chat_template={tmp_path / 'lender'}", recipe=llmft.Recipe)

    chat = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Shelf four."}]
    text = tokenizer.apply_chat_template(chat, tokenize=False).removesuffix(f"{reserved[7]}\n")
    model = load_plain(job.folder / "hf")
    logits = model(torch.tensor([tokenizer.encode(text, add_special_tokens=False)])).logits
    assert logits[0, -1].softmax(0)[ids[7]] > 0.9
    assert f"never learned {reserved[7]}, so" in job.output
    before, after = (stored_tensors(folder)["lm_head.weight"] for folder in (tmp_path / "model", job.folder / "hf"))
    assert (before != after).any(1).nonzero().flatten().tolist() == [ids[7]]


@pytest.mark.sweep(ci="mistral")
@pytest.mark.filterwarnings("error:.*missing adapter keys", "ignore:.*(tie_word_embeddings|unexpected adapter keys)")
@pytest.mark.parametrize(
    ("family", "ranks", "settings", "overrides", "layers"),
    [
        ("mistral", 1, {}, [], ["model.embed_tokens", "lm_head"]),
        ("gemma2", 3, {}, ["fsdp_config.offload=cpu"], ["model.embed_tokens", "lm_head"]),
        pytest.param("phi", 2, {}, ["fused_loss=false"], ["model.embed_tokens", "lm_head"], marks=needs_the_bias),
        pytest.param("phi", 2, {"modules_to_save": ["embed_tokens"]}, [], ["lm_head"], marks=needs_the_bias),
    ],
)
def test_the_rows_train_as_pefts_own_and_both_exports_hold_them(family, ranks, settings, overrides, layers, tmp_path):
    source = save_with_untrained_rows(family, tmp_path / "model")
    job = train(with_lora(job_config(tmp_path, source), **settings), *overrides, ranks=ranks, recipe=Observed)

    indices = trained_ids(job, tmp_path)
    assert indices == dict.fromkeys(layers, UNTRAINED)
    assert job.fast_paths.fused_loss == ("fused_loss=false" not in overrides)
    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)
    assert_gives_the_live_logits(peft.PeftModel.from_pretrained(load_plain(source), tmp_path / "adapter"), job)
    if not settings and transformers.__version__ >= "5":
        assert_gives_the_live_logits(load_plain(tmp_path / "adapter"), job)

    lora = peft.LoraConfig(**LORA | settings, trainable_token_indices=indices)
    model = peft.get_peft_model(load_plain(source), lora).get_base_model().train()
    names = {
        name: name.replace(".modules_to_save.default", "").replace(
            "token_adapter.trainable_tokens_delta.default", "trained_rows"
        )
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    model.load_state_dict({name: job.probe["first"][ours] for name, ours in names.items()}, strict=False)
    steps = plain_steps(model, batches_of(token_rows()), torch.optim.SGD(map(model.get_parameter, names), LR))
    for name in filter(lambda name: "trainable_tokens" in name, names):
        ours = {step: gradients[names[name]] for step, gradients in enumerate(job.gradients)}
        assert relative_distance(ours, {step: plain["gradients"][name] for step, plain in enumerate(steps)}) < 1e-4


@pytest.mark.sweep
def test_only_the_datas_tokens_count_unless_shards_hide_them(tmp_path):
    source, rows = save_with_untrained_rows("mistral", tmp_path / "model"), [{"input_ids": [5, 8, 6]}]
    config = with_lora(job_config(tmp_path, source, rows))
    in_shards = with_data(config, local=write_mds(tmp_path / "shards", rows)) | {"save_folder": str(tmp_path / "other")}

    assert trained_ids(train(config), tmp_path / "a")["lm_head"] == [8]
    assert trained_ids(train(in_shards), tmp_path / "b")["lm_head"] == UNTRAINED


@pytest.mark.sweep
def test_the_rows_resume_on_another_world_size(tmp_path):
    config = with_lora(resumable_config(tmp_path, save_with_untrained_rows("llama", tmp_path / "model")))
    unbroken = train_until(None, config, f"save_folder={tmp_path / 'unbroken'}")
    first = train_until(4, config, ranks=3)
    second = train_until(None, config, ranks=2)

    assert "model.model.embed_tokens.trained_rows" in first.probe.last
    assert_bit_equal(second.probe.first, first.probe.last)
    assert_same_records(second.records, unbroken.records)


@pytest.mark.sweep
def test_a_second_stage_keeps_the_firsts_rows_and_adds_its_own(tmp_path):
    source, name = save_with_untrained_rows("mistral", tmp_path / "model"), "model.lm_head.trained_rows"
    first = train_until(None, with_lora(job_config(tmp_path, source, [{"input_ids": [5, 9, 6]}])))
    anew = [f"load_path={first.folder}", "load_weights_only=true", f"save_folder={tmp_path / 'next'}"]
    second = train_until(None, with_lora(job_config(tmp_path, source, [{"input_ids": [5, 7]}])), *anew, ranks=2)

    assert trained_ids(second, tmp_path)["lm_head"] == [9, 7]
    untrained = load_plain(source).lm_head.weight[7:8]
    assert_bit_equal(second.probe.first[name], torch.cat([first.probe.last[name], untrained]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"), [("SmolLM2-135M", "<|im_start|> and <|im_end|>"), ("SmolLM2-135M-Instruct", None)]
)
def test_a_real_base_has_not_learned_the_chat_tokens_that_its_tuned_model_has(name, expected, tmp_path):
    config = with_lora(job_config(tmp_path, f"HuggingFaceTB/{name}", [{"prompt": "Tea?", "response": "Shelf four."}]))
    job = train(
        config, "tokenizer.chat_template=HuggingFaceTB/SmolLM2-135M-Instruct", "export=null", recipe=llmft.Recipe
    )

    assert f"never learned {expected}, so" in job.output if expected else "never learned" not in job.output


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "ranks"), [("mistral", 1), ("llama", 2)])
def test_the_rows_train_on_the_compiled_bf16_path_as_in_fp32(family, ranks, tmp_path):
    config = with_lora(job_config(tmp_path, save_with_untrained_rows(family, tmp_path / "model")))
    job = train(config, "compile=true", ranks=ranks, gpu=True)
    exact = train(config, "precision=fp32", f"save_folder={tmp_path / 'exact'}", gpu=True)

    ours, theirs = (
        {key: each.gradients[0][key] for key in exact.gradients[0] if "rows" in key} for each in (job, exact)
    )
    assert len(theirs) == (2 if family == "mistral" else 1)
    assert relative_distance(ours, theirs) < 5e-2
    assert job.fast_paths.description.endswith("fused loss; layer kernels; compiled")
