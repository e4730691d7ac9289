"""`tokenizer.add_tokens`, and a tokenizer that extends the model's own."""

import peft
import pytest
import torch
import transformers

import llmft
from tests.export.test_export import stored_tensors
from tests.model.lora.test_first_adapter import our_name
from tests.model.lora.test_lora import LORA, Observed, assert_gives_the_live_logits, with_lora
from tests.support.jobs import LR, batches_of, command, export, job_config, train
from tests.support.models import save_with_tokenizer
from tests.support.reference import load_plain, plain_loss, plain_steps, relative_distance
from tests.support.resuming import assert_bit_equal, assert_same_records, train_until

TOKENS = ["<shelf>", "hello-user"]
TEXTS = [f"say {'ab ' * count}{TOKENS[count % 2]} please{TOKENS[0]}" for count in range(15)]
pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")


def with_new_tokens(folder, family, way="add_tokens"):
    """The config, and in plain transformers the model and the rows."""
    source = save_with_tokenizer(family, folder / "model")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(source), load_plain(source).train()
    pieces = [tokenizer.encode(token, add_special_tokens=False) for token in TOKENS]
    tokenizer.add_tokens(TOKENS)
    tokenizer.save_pretrained(folder / "tokenizer")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[-2:] = torch.stack([layer.weight.data[own].mean(0) for own in pieces])
    rows = [{key: [*tokenizer.encode(text), 2] for key in ("input_ids", "labels")} for text in TEXTS]
    section = {"add_tokens": TOKENS} if way == "add_tokens" else {"name": str(folder / "tokenizer")}
    return job_config(folder, source, [{"text": text} for text in TEXTS]) | {"tokenizer": section}, model, rows


@pytest.mark.sweep(quick="mistral-1", ci="name")
@pytest.mark.parametrize(
    ("family", "ranks", "way", "has_adapter"),
    [
        ("mistral", 1, "add_tokens", True),
        ("llama", 3, "add_tokens", True),
        ("llama", 1, "add_tokens", False),
        ("mistral", 3, "name", False),
        ("mistral", 3, "name", True),
    ],
)
def test_new_rows_start_from_their_pieces_and_train_as_in_a_plain_loop(family, ranks, way, has_adapter, tmp_path):
    config, model, rows = with_new_tokens(tmp_path, family, way)
    job = train(with_lora(config) if has_adapter else config, ranks=ranks, recipe=Observed)

    if has_adapter:
        ids = [model.config.vocab_size - 2, model.config.vocab_size - 1]
        indices = ids if family == "llama" else {"embed_tokens": ids, "lm_head": ids}
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA, trainable_token_indices=indices)).get_base_model()
        model.load_state_dict({name: first for name, first in job.probe["first"].items() if "lora_" in name}, False)
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    steps = plain_steps(model, batches_of(rows), torch.optim.SGD(map(model.get_parameter, names), LR))
    for record, gradients, plain in zip(job.steps, job.gradients, steps, strict=True):
        assert record["loss"] == pytest.approx(plain["loss"], rel=0, abs=1e-5)
        assert relative_distance(gradients, {our_name(name): plain["gradients"][name] for name in names}) < 1e-5
    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)
    assert transformers.AutoTokenizer.from_pretrained(job.folder / "hf").encode(TEXTS[1]) == rows[1]["labels"][:-1]


@pytest.mark.sweep
def test_an_adapter_carries_its_tokens_across_a_resume_and_into_a_second_stage(tmp_path):
    config, _, _ = with_new_tokens(tmp_path, "mistral")
    config = with_lora(config) | {"optimizer": {"name": "adamw", "lr": 0.01}, "export": {"merge_adapter": False}}
    unbroken = train(config, f"save_folder={tmp_path / 'unbroken'}", recipe=Observed)
    first = train_until(1, config, ranks=3)
    second = train_until(None, config, ranks=2)
    onward = [f"model.pretrained_lora_id_or_path={second.folder}", f"save_folder={tmp_path / 'next'}"]
    stage = train_until(None, config | {"tokenizer": {}}, *onward)

    assert_bit_equal(second.probe.first, first.probe.last)
    assert_same_records(second.records, unbroken.records)
    assert_bit_equal(stage.probe.first, {name: second.probe.last[name] for name in stage.probe.first})
    assert [step["tokens"] for step in stage.steps] == [step["tokens"] for step in second.steps]
    assert_gives_the_live_logits(peft.AutoPeftModelForCausalLM.from_pretrained(unbroken.folder / "hf"), unbroken)
    assert export(second.folder, "--out", tmp_path / "merged", "--merge-adapter") == 0
    before, after = (stored_tensors(tmp_path / name)["lm_head.weight"] for name in ("model", "merged"))
    assert_bit_equal(after[:-2], before)


@pytest.mark.sweep
@pytest.mark.parametrize("multiple", [None, 64])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [5, 6]},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    ],
    ids=["plain", "whole", "rows", "adapted"],
)
def test_an_adapter_for_which_plain_peft_grew_the_model_goes_on_from_its_loss(settings, multiple, tmp_path):
    config, _, rows = with_new_tokens(tmp_path, "mistral")
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer"),
        load_plain(tmp_path / "model"),
    )
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=multiple, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA | settings, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    config = config | {"tokenizer": {}}, f"model.pretrained_lora_id_or_path={tmp_path / 'adapter'}"
    train_until(1, *config)
    job = train(*config, ranks=2, recipe=Observed)

    assert job.steps[0]["loss"] == pytest.approx(plain_loss(model, batches_of(rows)[0])[0].item(), rel=0, abs=1e-5)
    assert export(job.folder, "--out", tmp_path / "merged") == 0
    assert_gives_the_live_logits(load_plain(tmp_path / "merged"), job)


def test_a_token_that_would_decode_as_other_text_is_refused(tmp_path):
    with pytest.raises(llmft.ConfigError, match="add_tokens: this tokenizer would decode Müller as M"):
        train(with_new_tokens(tmp_path, "llama")[0], "tokenizer.add_tokens=[Müller]")


@pytest.mark.slow
def test_a_real_model_learns_to_write_five_new_tokens_with_lora(tmp_path):
    shelves = {"tea": "<drinks>", "soap": "<cleaning>", "nails": "<tools>", "plums": "<fruit>", "ink": "<office>"}
    rows = [{"prompt": f"Where are the {item}?", "response": token} for item, token in shelves.items()]
    config = with_lora(job_config(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", rows), r=16, lora_alpha=32)
    config |= {"optimizer": {"name": "adamw", "lr": 1e-3}, "max_duration": "30ba", "save_interval": "never"}
    job = train(config | {"tokenizer": {"add_tokens": list(shelves.values())}}, recipe=llmft.Recipe)

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(job.folder / "hf"), load_plain(job.folder / "hf")
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        answer = model.generate(**prompt, max_new_tokens=5, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.convert_ids_to_tokens(answer) == [row["response"], "<|im_end|>"]
    assert "<office>" in command("generate", job.folder, rows[-1]["prompt"]).stdout
