"""Reward models and classifiers: their losses, and their exports in plain transformers."""

import peft
import pytest
import torch
import transformers
from tokenizers import processors

import llmft
from llmft import ConfigError
from tests.model.lora.test_lora import with_lora
from tests.objectives.test_equalities import SMALL, UNSHARED, assert_equals_the_definition, config_for, over_a_resume
from tests.support import ROOT
from tests.support.jobs import command, export, train
from tests.support.models import CHATML, needs_current, save_with_tokenizer, tiny_model, tiny_tokenizer
from tests.support.objectives import TERMS, chat_text, pairs
from tests.support.reference import load_plain
from tests.support.shards import inspected

SCORER = transformers.AutoModelForSequenceClassification
LABELS = {
    "single": lambda number: ["sad", "glad", "mad"][number % 3],
    "multiple": lambda number: ["sad", "glad", "mad"][number % 2 : number % 4],
    "regression": lambda number: number / 4 - 1,
}


def texts(problem, count=15, seed=0, has_pair=False):
    rows = pairs(count, seed)
    rows[0]["prompt"] = "a"
    return [
        {"text": row["prompt"], "label": LABELS[problem](number)} | ({"text_pair": row["chosen"]} if has_pair else {})
        for number, row in enumerate(rows)
    ]


def save_source(family, folder, template=None):
    """BERT has token types and dropout. GPT-2's only special token ends texts."""
    if family not in ("bert", "gpt2"):
        return save_with_tokenizer(family, folder, template)
    tokenizer = tiny_tokenizer(adds_bos=False)
    if family == "bert":
        tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
        tokenizer.pad_token, names = "<unk>", ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
        config = tiny_model("bert", vocab_size=len(tokenizer), is_decoder=False, hidden_dropout_prob=0.3).config
        model = transformers.AutoModelForMaskedLM.from_config(config)
        model.bert.load_state_dict(tiny_model("bert", vocab_size=len(tokenizer)).bert.state_dict())
    else:
        tokenizer.bos_token, model = "</s>", tiny_model(family, vocab_size=len(tokenizer))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def assert_trains_and_exports_as_plain(job, config, source, inputs):
    """`inputs` are the tokenizer's for some texts of unequal length."""
    exported, tokenizer = (
        load_plain(job.folder / "hf", SCORER),
        transformers.AutoTokenizer.from_pretrained(job.folder / "hf"),
    )
    stated = {key: getattr(exported.config, key) for key in ("id2label", "label2id", "problem_type")}
    model = SCORER.from_pretrained(source, attn_implementation="eager", **stated)
    model.config.pad_token_id = tokenizer.pad_token_id
    model = assert_equals_the_definition(job, config, model, tokenizer=tokenizer)

    def scores(model, chosen):
        return model.eval()(
            **tokenizer(
                **{key: values[chosen] if isinstance(values, list) else values for key, values in inputs.items()},
                padding=True,
                return_tensors="pt",
            )
        ).logits

    alone = [slice(at, at + 1) for at in range(len(inputs["text"]))]
    expected = torch.cat([scores(model, one) for one in alone])
    torch.testing.assert_close(torch.cat([scores(exported, one) for one in alone]), expected, rtol=0, atol=1e-4)
    assert export(job.folder, "--out", job.folder.parent / "again") == 0
    others = [exported, load_plain(job.folder.parent / "again", SCORER)]
    if config["model"].get("peft_config"):
        assert export(job.folder, "--out", job.folder.parent / "adapter", "--no-merge-adapter") == 0
        others.append(
            peft.AutoPeftModelForSequenceClassification.from_pretrained(job.folder.parent / "adapter", **stated)
        )
        others[-1].config.pad_token_id = tokenizer.pad_token_id
    for other in others:
        torch.testing.assert_close(scores(other, slice(None)), expected, rtol=0, atol=1e-4)


@pytest.mark.sweep(ci="llama-False")
@pytest.mark.parametrize(
    ("family", "has_adapter", "template", "ranks", "overrides"),
    [
        ("llama", False, CHATML, (1, 3), [SMALL]),
        ("llama", True, None, (3, 1), [UNSHARED]),
        ("mistral", True, CHATML, (1, 3), ["packing=false", SMALL]),
        ("gemma2", False, None, (3, 1), []),
    ],
    ids=lambda value: "chat" if value == CHATML else None,
)
def test_a_reward_model_trains_and_scores_as_in_plain_transformers(
    family, has_adapter, template, ranks, overrides, tmp_path
):
    source = save_source(family, tmp_path / "model", template)
    config = config_for(tmp_path, source, {"name": "reward", "center": 0.1})
    job = over_a_resume(with_lora(config) if has_adapter else config, *overrides, ranks=ranks)

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    chats = [chat_text(tokenizer, row["prompt"], row["chosen"]) for row in pairs(4)]
    assert_trains_and_exports_as_plain(job, config, source, {"text": chats, "add_special_tokens": not template})
    assert ("; shared prefixes" in job.fast_paths.description) == (overrides in ([], [SMALL]))


@pytest.mark.sweep(quick="bert-single", ci="multiple")
@pytest.mark.parametrize(
    ("family", "problem", "has_adapter", "ranks"),
    [
        ("bert", "single", False, (1, 3)),
        ("llama", "multiple", True, (3, 1)),
        ("bert", "regression", True, (3, 1)),
        ("roberta", "multiple", False, (2, 1)),
        # The stock stack's peft cannot build this one.
        pytest.param("distilbert", "single", True, (1, 2), marks=needs_current),
        ("llama", "single", False, (1, 3)),
    ],
)
def test_a_classifier_trains_and_scores_as_in_plain_transformers(family, problem, has_adapter, ranks, tmp_path):
    source, rows = save_source(family, tmp_path / "model"), texts(problem, has_pair=family == "bert")
    config = config_for(tmp_path, source, {"name": "classify"}, rows, texts(problem, 9, 1, has_pair=family == "bert"))
    job = over_a_resume(with_lora(config) if has_adapter else config, SMALL, ranks=ranks)

    inputs = {key: [row[key] for row in rows[:4]] for key in rows[0].keys() - {"label"}}
    assert_trains_and_exports_as_plain(job, config, source, inputs)
    names = ["score"] if problem == "regression" else ["glad", "mad", "sad"]
    assert transformers.AutoConfig.from_pretrained(job.folder / "hf").id2label == dict(enumerate(names))
    assert "writes no answers" in command("generate", job.folder, "say").stderr


@pytest.mark.sweep
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_model_whose_only_special_token_ends_texts_gets_one_to_pad_with(has_adapter, tmp_path):
    source = save_source("gpt2", tmp_path / "model")
    config = config_for(tmp_path, source, {"name": "reward"})
    job = train(with_lora(config) if has_adapter else config, ranks=2)

    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(job.folder / "hf"),
        load_plain(job.folder / "hf", SCORER),
    )
    chosen = [chat_text(tokenizer, row["prompt"], row["chosen"]) for row in job.lines(tmp_path / "eval.jsonl")]
    scores = model(**tokenizer(chosen, padding=True, return_tensors="pt", return_token_type_ids=False)).logits
    assert scores.mean().item() == pytest.approx(job.evaluations[-1]["eval_reward_chosen"], abs=1e-5)


def test_a_new_head_is_the_same_on_any_world_size_and_a_trained_one_goes_on(tmp_path):
    config = config_for(
        tmp_path, save_source("llama", tmp_path / "model"), {"name": "classify"}, *[texts("single")] * 2
    )
    order = "objective.labels=[sad, glad, mad]"
    first, other = (train(config, order, f"save_folder={tmp_path / str(ranks)}", ranks=ranks) for ranks in (1, 2))
    second = train(config, f"model.pretrained_model_name_or_path={first.folder / 'hf'}", "eval_first=true")

    assert other.steps[0]["loss"] == pytest.approx(first.steps[0]["loss"], abs=1e-6)
    assert second.evaluations[0]["eval_loss"] == pytest.approx(first.evaluations[-1]["eval_loss"], abs=1e-6)
    anew = "objective.labels=[glad, mad, sad]", f"save_folder={tmp_path / 'third'}"
    for start in (
        [f"model.pretrained_model_name_or_path={first.folder / 'hf'}"],
        [f"load_path={first.folder}", "load_weights_only=true"],
    ):
        with pytest.raises(ConfigError, match=r'in their places there: \["sad", "glad", "mad"\]'):
            train(config, *start, *anew)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["10", "9.0", " 9"], ["10", "9", "9"]),
        (["TRUE", "false", "True"], ["true", "false", "true"]),
        (["0.5", "1", "-2"], [0.5, 1, -2]),
        (['"[""b"", ""a""]"', "[]", "a"], [["a", "b"], [], ["a"]]),
    ],
)
def test_labels_are_read_as_a_table_has_them(cells, labels, tmp_path):
    config = config_for(tmp_path, save_source("llama", tmp_path / "model"), {"name": "classify"}) | {
        "eval_loader": None
    }
    (tmp_path / "rows.csv").write_text("Review,Stars\n" + "".join(f"say ab,{cell}\n" for cell in cells))
    config["train_loader"] = {
        "dataset": {"path": str(tmp_path / "rows.csv"), "columns": {"text": "Review", "label": "Stars"}}
    }

    assert [example["label"] for example in inspected(config)["examples"]] == labels


@pytest.mark.parametrize(
    ("training", "evaluation", "settings", "message"),
    [
        (["a", "b"], ["c"], {}, 'eval.jsonl line 1: the class "c" is not among those that are trained, a and b'),
        (["a", "b"], ["c"], {"labels": ["a", "b", "c"]}, "the class c is in the evaluation data alone"),
        (["a", "a"], ["a"], {}, "have only the class a"),
        (["a", ""], ["a"], {}, "line 2: label is empty"),
        ([[0, 1, 0], [1, 0, 0]], [[0]], {}, "line 1: label has a class twice"),
        ([[0, 1], [1, 0]], [[0]], {}, "every label has the same classes"),
        ([[0.2, 0.8], [1, 0]], [[0]], {}, "line 1: label has a class twice, or a fraction"),
        (["a", "b"], ["a"], {"problem_type": "regression"}, 'line 1: label is "a"; write a number'),
    ],
)
def test_labels_that_cannot_be_learned_are_refused(training, evaluation, settings, message, tmp_path):
    rows = (
        [{"text": f"say {number}", "label": label} for number, label in enumerate(each)]
        for each in (training, evaluation)
    )
    config = config_for(tmp_path, save_source("llama", tmp_path / "model"), {"name": "classify"} | settings, *rows)

    with pytest.raises(ConfigError, match=message):
        train(config)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reward", "classify"])
def test_a_real_models_export_gives_the_trained_scores_alone_and_in_a_padded_batch(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    source = "model.pretrained_model_name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct"
    short = "max_duration=2ba", "eval_first=false", "save_interval=never", "export.dtype=float32"
    job = train(f"yamls/{name}.yaml", source, *short, f"save_folder={tmp_path}", recipe=llmft.Recipe)

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"), load_plain(tmp_path / "hf", SCORER)
    rows = job.lines(ROOT / f"llmft/starter/{'pairs' if name == 'reward' else 'classes'}/eval.jsonl")
    inputs = [row.get("text") or chat_text(tokenizer, row["prompt"], row["chosen"]) for row in rows]
    with torch.no_grad():
        loss = TERMS[name](model, None, tokenizer, rows, name)["loss"]
        alone = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in inputs])
        padded = model(**tokenizer(inputs, padding=True, return_tensors="pt")).logits
    assert loss.item() == pytest.approx(job.evaluations[-1]["eval_loss"], abs=1e-4)
    torch.testing.assert_close(padded, alone, rtol=0, atol=1e-4)
