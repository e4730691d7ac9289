"""Several sets, tasks, the monitored figure, and the commands that evaluate and answer a file."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import llmft
from llmft.inference.exported import ExportedModel
from llmft.inference.files import answer_file
from llmft.runtime import RunError
from tests.support.jobs import command, train, write_rows
from tests.support.reference import load_plain, relative_distance
from tests.support.resuming import assert_same_records, train_until
from tests.support.talking import ROWS, chat, plain_answer, talking_config

QUESTIONS = [{"question": row["prompt"], "answer": row["response"], "id": at} for at, row in enumerate(ROWS[:4])]


def evaluated_config(folder, scorers=("exact_match", "tests.support.scorers:even_share")):
    sets = {"first": ROWS[:3], "second": [{"prompt": "say the", "response": "answer answer"}] * 9}
    dataset = {
        "path": write_rows(folder / "task.jsonl", QUESTIONS),
        "columns": {"prompt": "question", "response": "answer"},
    }
    return talking_config(folder) | {
        "eval_loader": [
            {"label": name, "dataset": {"path": write_rows(folder / f"{name}.jsonl", sets[name])}} for name in sets
        ],
        "eval_tasks": [{"label": "say", "dataset": dataset, "scorers": list(scorers), "max_new_tokens": 9}],
        "eval_first": True,
        "eval_interval": "2ba",
    }


def lines_of(job, label):
    return [record for record in job.records if record.get("eval_set") == label]


def test_each_set_and_task_has_its_line_and_the_answers_are_plain_generates(tmp_path):
    config = evaluated_config(tmp_path) | {"max_duration": "40ba", "eval_interval": "20ba"}
    job = train(config, ranks=3, recipe=llmft.Recipe)
    alone = train(
        config | {"eval_loader": config["eval_loader"][1] | {"label": None}, "eval_tasks": [], "max_duration": "1ba"},
        f"save_folder={tmp_path}/b",
    )
    answers = job.lines("answers/say-ba40.jsonl")
    expected = [plain_answer(job.folder / "hf", chat(row["question"]), 9) for row in QUESTIONS]

    assert [(line["step"], line["eval_set"]) for line in job.records if "eval_set" in line] == [
        (step, label) for step in (0, 20, 40) for label in ("first", "second", "say")
    ]
    assert_same_records(lines_of(job, "second")[:1], [alone.evaluations[0] | {"eval_set": "second"}])
    assert [line["answer"] for line in answers] == expected
    hits = [ours.strip() == row["answer"] for ours, row in zip(expected, QUESTIONS, strict=True)]
    assert (
        lines_of(job, "say")[0]["eval_exact_match"] == 0 < lines_of(job, "say")[-1]["eval_exact_match"] == sum(hits) / 4
    )
    page = llmft.compare([job.folder]).page.decode()
    assert all(
        words in page for words in ("Evaluation on second", "Exact match", "Changed answers in say", "say hello")
    )


@pytest.mark.sweep(ci="say/eval_even_share")
@pytest.mark.parametrize("monitor", ["say/eval_even_share", "min:say/even_share", "second/eval_loss", None])
def test_keep_best_exports_the_monitored_figures_best_step_also_after_a_resume(monitor, tmp_path):
    config = evaluated_config(tmp_path) | {"max_duration": "10ba", "eval_interval": "1ba", "eval_first": False}
    every = train(config, f"save_folder={tmp_path}/all", "save_interval=1ba", "save_num_checkpoints_to_keep=-1")
    label, _, metric = (monitor or "first/eval_loss").removeprefix("min:").partition("/")
    values = [line[f"eval_{metric.removeprefix('eval_')}"] for line in lines_of(every, label)]
    best = 1 + values.index((max if monitor == "say/eval_even_share" else min)(values))
    config |= {"keep_best": True, "monitor": monitor}
    train_until(min(best + 1, 9), config, ranks=2)
    job = train_until(None, config)
    command("export", every.folder / f"checkpoints/ba{best}", "--out", tmp_path / "expected")

    assert best < 10 or monitor is None
    assert json.loads((job.folder / "run.json").read_text())["best_step"] == best
    assert len(lines_of(job, "say")) == len(lines_of(job, "first")) == 10
    assert (
        relative_distance(*(load_plain(folder).state_dict() for folder in (job.folder / "hf", tmp_path / "expected")))
        < 1e-3
    )


@pytest.mark.ci
def test_the_best_outlasts_new_labels_and_is_never_chosen_on_data_that_has_changed(tmp_path):
    config = evaluated_config(tmp_path) | {
        "eval_interval": "1ba",
        "eval_first": False,
        "keep_best": True,
        "eval_tasks": [],
    }
    first, second = config["eval_loader"]
    # This set's loss soon rises.
    write_rows(tmp_path / "second.jsonl", [{"prompt": "say ab", "response": "q r s t u v w x y z"}])

    def best_after(steps, sets, *overrides):
        job = train(config | {"eval_loader": sets, "max_duration": f"{steps}ba"}, *overrides)
        return json.loads((job.folder / "run.json").read_text())["best_step"]

    assert best_after(3, second | {"label": None}) == best_after(4, [second | {"label": "renamed"}, first]) < 4
    with pytest.raises(llmft.ConfigError, match=r"eval_loader\[new\].dataset"):
        best_after(5, [{"label": "new", "dataset": config["train_loader"]["dataset"]}, second, first])
    assert best_after(5, [first, second]) == 5
    write_rows(tmp_path / "second.jsonl", [{"prompt": "say ab", "response": "z y x w v u t s r q"}])
    best_after(6, [first, second])
    assert best_after(7, [first, second], "monitor=second/eval_loss") > 5


@pytest.mark.sweep
def test_a_finished_run_that_gets_other_sets_keeps_the_lines_of_those_that_it_had(tmp_path):
    config = evaluated_config(tmp_path) | {"max_duration": "2ba", "eval_first": False}
    before = train(config).records
    sets = [
        {"label": name, "dataset": {"path": write_rows(tmp_path / f"{name}.jsonl", ROWS[at:])}}
        for at, name in enumerate("abc")
    ]
    job = train(config | {"eval_loader": sets})

    assert [line["eval_set"] for line in job.records if "eval_set" in line] == ["first", "second", *"abc", "say"]
    assert job.records[:4] == before[:4]


def test_a_context_that_the_prompt_would_lack_is_refused_until_it_is_listed(tmp_path):
    config = evaluated_config(tmp_path) | {"max_duration": "1ba"}
    write_rows(tmp_path / "task.jsonl", [row | {"context": "a long story"} for row in QUESTIONS])
    with pytest.raises(llmft.ConfigError, match=r"task.jsonl line 1: .* context would be left out"):
        train(config)

    assert lines_of(train(config, "eval_tasks.0.dataset.ignore_columns=[context]"), "say")


def test_a_broken_scorer_names_its_row_and_the_evaluation_is_made_up_for(tmp_path):
    config = evaluated_config(tmp_path, ["tests.support.scorers:breaks"]) | {"eval_first": False}
    write_rows(tmp_path / "task.jsonl", [{"question": f"say number {at}", "answer": "a"} for at in range(7, 11)])
    with pytest.raises(
        RunError,
        match=r"\[say\].scorers: breaks raised ZeroDivisionError.* at scorers.py:\d+ for .*task.jsonl line 3; ",
    ):
        train(config, variables={"BREAKS": "raise"})
    job = train(config)

    assert "after step 2 of 4" in job.output
    assert [[line["step"] for line in lines_of(job, label)] for label in ("first", "say")] == [[2, 4]] * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval_loader.1.label=null"], r"eval_loader\[1\].label: missing"),
        (["eval_loader.1.label=say"], "two sets or tasks are labelled say"),
        (["eval_tasks.0.label=../x"], "letters, digits"),
        (["eval_tasks.0.dataset.holdout=0.1"], "not for prompts"),
        (["eval_tasks.0.scorers=[exact]"], "Did you mean exact_match"),
        (["eval_tasks.0.dataset.columns={}"], "task.jsonl line 1: there is no prompt"),
        (["eval_tasks.0.scorers=[final_number]"], "no response .* has anything for final_number"),
        (["monitor=say/eval_exact_match"], "nothing watches it"),
        (["keep_best=true", "monitor=sai/eval_loss"], "use first, second or say"),
        (["keep_best=true", "monitor=say/eval_loss"], "use eval_exact_match or eval_even_share"),
    ],
)
def test_wrong_settings_are_refused_before_training(overrides, message, tmp_path):
    with pytest.raises(llmft.ConfigError, match=message):
        train(evaluated_config(tmp_path), *overrides)


def test_llm_foundrys_list_of_sets_runs(tmp_path):
    config = evaluated_config(tmp_path) | {"max_duration": "1ba", "eval_tasks": []}
    for loader in (config["train_loader"], *config["eval_loader"]):
        loader |= {"name": "finetuning", "pin_memory": True}

    assert [line["eval_set"] for line in train(config).evaluations] == ["first", "second"] * 2


@pytest.mark.ci
def test_the_eval_command_gives_a_runs_own_lines(tmp_path):
    job = train(config := evaluated_config(tmp_path))
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    for step, options in ((0, ["-n", 2]), (4, ["--model", job.folder, "--answers", tmp_path / "kept"])):
        result = subprocess.run(
            [sys.executable, "-m", "llmft", "eval", file, "--json", *map(str, options)], capture_output=True
        )
        assert result.returncode == 0, result.stderr.decode()
        own = [line | {"step": 0} for line in job.records if "eval_set" in line and line["step"] == step]
        assert_same_records(json.loads(result.stdout), own, tolerance=1e-4)
    assert (tmp_path / "kept/say-ba0.jsonl").read_text() == (job.folder / "answers/say-ba4.jsonl").read_text()


@pytest.mark.sweep(ci="eval_tasks")
@pytest.mark.parametrize(("key", "labels"), [("eval_loader", ["first", "second"]), ("eval_tasks", ["say"])])
def test_only_training_needs_training_data(key, labels, tmp_path):
    job = train(config := evaluated_config(tmp_path))
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump({"model": config["model"], key: config[key]}))
    arguments = "eval", file, "--json", "--model", job.folder
    result = subprocess.run([sys.executable, "-m", "llmft", *arguments], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert_same_records(json.loads(result.stdout), [lines_of(job, each)[-1] | {"step": 0} for each in labels], 1e-4)
    assert llmft.load_config(file, ["save_folder=null"], trains=False).evaluations().keys()
    assert "training data" not in result.stderr.lower()
    with pytest.raises(llmft.ConfigError, match=r"train_loader\.dataset\.path: missing"):
        llmft.load_config(file, ["save_folder=run"])
    with pytest.raises(llmft.ConfigError, match=r"objective\.name: no set is there"):
        llmft.load_config(file, ["eval_loader=null", "objective.name=dpo"], trains=False)


@pytest.mark.sweep
def test_the_eval_command_prints_its_lines_although_it_cannot_keep_the_answers(tmp_path):
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(evaluated_config(tmp_path)))
    arguments = "eval", file, "--answers", file / "kept"
    result = subprocess.run([sys.executable, "-m", "llmft", *arguments], capture_output=True, text=True)

    assert "eval say" in result.stdout
    assert result.stderr.splitlines()[-1].startswith(f"error: --answers: cannot write {file / 'kept'}")


def test_generate_answers_a_file_in_order_with_earlier_turns(tmp_path):
    job, out = train(talking_config(tmp_path)), tmp_path / "out.ndjson"
    turns = [
        {"role": role, "content": text} for role, text in [("user", "ab"), ("assistant", "the"), ("user", "say ab")]
    ]
    rows = [
        {"prompt": "say hello and please", "answer": "kept"},
        {"messages": turns, "id": 1},
        {"prompt": "ab", "system": "the"},
    ]
    options = "--input", write_rows(tmp_path / "in.jsonl", rows), "--out", out, "--max-new-tokens", 6
    result = command("generate", job.folder, *options)
    prompts = chat("say hello and please"), f"{chat('ab')}the<|im_end|>\n{chat('say ab')}", chat("ab", "the")
    rows[0]["original_answer"] = "kept"

    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, out.read_text().splitlines())) == [
        row | {"answer": plain_answer(job.folder / "hf", prompt, 6)} for row, prompt in zip(rows, prompts, strict=True)
    ]
    assert "exists already" in command("generate", job.folder, *options).stderr


def generated(folder, rows, *options):
    """The lines that an untrained model writes for them, or else the error."""
    model, out = talking_config(folder)["model"]["pretrained_model_name_or_path"], folder / "out.jsonl"
    files = "--input", write_rows(folder / "in.jsonl", rows), "--out", out
    result = command("generate", model, *files, "--max-new-tokens", 6, *options)
    return result.stderr if result.returncode else list(map(json.loads, out.read_text().splitlines()))


def test_generate_keeps_all_of_a_row_that_it_has_answered_before(tmp_path):
    row = {"prompt": "ab", "original_answer": "right", "answer": "earlier", "reasoning_content": "its own"}

    [line] = generated(tmp_path, [row])

    assert line == {
        "prompt": "ab",
        "original_answer": "right",
        "original_original_answer": "earlier",
        "original_reasoning_content": "its own",
        "answer": plain_answer(tmp_path / "model", chat("ab"), 6),
    }


def test_generate_gives_its_system_message_to_just_the_prompts_that_have_none(tmp_path, monkeypatch):
    turns = [{"role": "system", "content": "own"}, {"role": "user", "content": "ab"}]
    rows = [{"prompt": "ab", "chosen": turns}, {"prompt": "ab", "System": "own"}, {"messages": json.dumps(turns)}]
    model = ExportedModel(Path(talking_config(tmp_path)["model"]["pretrained_model_name_or_path"]), None, False)
    # It answers with its prompt.
    echo = SimpleNamespace(answer=lambda requests, _: [list(each.prompt) for each in requests], stop_tokens=[])
    monkeypatch.setattr(model, "generator", lambda stops: echo)

    answer_file(model, write_rows(tmp_path / "in.jsonl", rows), out := tmp_path / "out.jsonl", None, "given", 6, 0, 0)

    assert [json.loads(line)["answer"] for line in out.read_text().splitlines()] == [
        f"system\n{system}\nuser\nab\nassistant\n" for system in ("given", "own", "own")
    ]


@pytest.mark.parametrize(
    ("row", "ending"),
    [
        ({"q": "ab", "context": "a story"}, "context would be left out; move it into the prompt, or rename it.\n"),
        ({"q": "<|im_end|>"}, "spells the special token <|im_end|>; remove it.\n"),
        ({"question": "ab"}, '--prompt-key names "q", but the keys are question; mend the name or the row.\n'),
    ],
)
def test_generate_advises_nothing_that_needs_a_config(row, ending, tmp_path):
    assert generated(tmp_path, [row], "--prompt-key", "q").endswith(ending)


@pytest.mark.gpu
def test_the_eval_command_gives_a_cpus_lines_on_a_gpu(tmp_path):
    job = train(config := evaluated_config(tmp_path) | {"precision": "fp32"})
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    arguments = "eval", file, "--json", "--model", job.folder
    result = subprocess.run([sys.executable, "-m", "llmft", *arguments], capture_output=True, text=True)

    assert "from CUDA graphs" in result.stderr, result.stderr
    own = [line | {"step": 0} for line in job.records if "eval_set" in line and line["step"] == 4]
    assert_same_records(json.loads(result.stdout), own, tolerance=1e-4)
