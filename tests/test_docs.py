"""The manual's links, configs and commands, as they stand there."""

import re
import shlex
import shutil

import pytest
import yaml

from llmft import load_config
from scripts import draw_chart
from tests.support import ROOT
from tests.support.jobs import command, train, write_rows
from tests.support.talking import ROWS, talking_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        yield from (
            (page.name, text) for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readmes_chart_has_the_manuals_figures():
    assert draw_chart.CHART.read_text() == draw_chart.chart(), "run scripts/draw_chart.py"
    assert draw_chart.speeds_of("a", "| Work | Peer | Ratio |\n|---|---|---|\n| `a` | 8 | 1.25 |\n")["Peer"] == 0.8


def test_every_link_has_its_target_and_every_page_is_linked_from_the_readme():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))

    assert broken == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize(("page", "text"), list(blocks("yaml")), ids=lambda value: value.split(":")[0])
def test_every_config_is_valid(page, text):
    data = {"dataset": {"path": "rows.jsonl"}}
    rest = {
        "model": {"pretrained_model_name_or_path": "m"},
        "train_loader": data,
        "eval_loader": None if "holdout" in text else data,
        "save_folder": "r",
    }

    assert not load_config(rest | yaml.safe_load(text)).notices


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """The files and runs that the commands name, with a tiny model."""
    folder = tmp_path_factory.mktemp("manual")
    config = talking_config(folder) | {"save_folder": "runs/first", "max_seq_len": 120}
    (folder / "train.yaml").write_text(yaml.safe_dump(config))
    adapter = "model.peft_config={peft_type: LORA, r: 2, target_modules: all-linear}"
    train(config, f"save_folder={folder}/runs/first")
    train(config, f"save_folder={folder}/runs/lora", adapter)
    shutil.copytree(folder / "runs/first", folder / "runs/quickstart")
    for name in ("my_rows.jsonl", "my_eval.jsonl"):
        write_rows(folder / name, ROWS)
    for name in ("yamls", "llmft"):
        (folder / name).symlink_to(ROOT / name)
    return folder


# What the reader fills in, and what would need a download, a bucket or 500 steps.
STAND_INS = {
    r" \[.*\]| > \S+": "",
    "CONFIG": "train.yaml",
    "DIR": "model",
    "ba500": "ba4",
    "(?<=eval train.yaml)": " eval_loader.dataset.path=my_eval.jsonl",
    "--out s3://bucket/": "--out ",
    # They have tests of their own.
    r"--out \S+\.gguf.*|--push .*": "--out my-model",
    r"(yamls/\w+\.yaml)": r"\1 model.pretrained_model_name_or_path=model",
    "(?=--mcli)": "save_folder=s3://bucket/run ",
    "(?=--(hosts|slurm|mcli))": "--dry-run ",
}
COMMANDS = [line for _, text in blocks("sh") for line in text.splitlines() if line.startswith(("llmft ", "composer"))]


@pytest.mark.sweep
@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: " ".join(line.split()[1:4]))
def test_every_command_works(line, workplace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workplace, tmp_path / "copy", symlinks=True))
    if "compared.html" in line:
        shutil.copytree("runs/lora", "runs/second")
    for pattern, stand_in in STAND_INS.items():
        line = re.sub(pattern, stand_in, line)
    _, name, *arguments = shlex.split(line, comments=True)

    # Their launchers have tests of their own.
    if name in ("train", "train.py"):
        assert "The result is in" in (output := train(*arguments).output) or "finished already" in output
    else:
        result = command(name, *arguments)
        assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr
