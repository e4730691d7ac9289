"""What `llmft launch` writes and refuses. test_hosts.py and test_slurm.py run it for real."""

import os
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import yaml
from mcli import RunConfig

from llmft import cli, load_config
from llmft.launch import mcli, slurm
from tests.support import ROOT
from tests.support.launched import AWKWARD

CONFIG = """
model: {pretrained_model_name_or_path: a/b}
train_loader: {dataset: {path: rows.jsonl}}
optimizer: {lr: 1e-4}
save_folder: s3://bucket/My Run
"""
SECRET = "hf_0123456789abcdef"
HOSTS, SLURM, MCLI = ["--hosts", "a,b"], ["--slurm"], ["--mcli", "--repo", "me/llmft@main"]


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.yaml").write_text(CONFIG)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            cli.main(["launch", "train.yaml", *arguments])
        output = capsys.readouterr()
        assert exit.value.code == status, output.err
        return output.err if status else output.out

    # An error's exit would leave this process deaf to Ctrl-C.
    monkeypatch.setattr("llmft.runtime.signals.ignore_stop_signals", lambda: None)
    return run


def parsed_run(path):
    with warnings.catch_warnings():
        # MCLI only warns about a key that it does not know.
        warnings.simplefilter("error")
        run = RunConfig.from_file(path)
    assert set(yaml.safe_load(Path(path).read_text())) <= set(vars(run))
    return run


@pytest.mark.parametrize("way", [HOSTS, SLURM, MCLI], ids=lambda way: way[0])
def test_a_dry_run_prints_and_writes_nothing(launch, way):
    assert "llmft train" in launch(*way, "--dry-run")
    assert [path.name for path in Path().iterdir()] == ["train.yaml"]


def test_a_dry_run_for_hosts_names_variables_and_overrides_without_their_values(launch, monkeypatch):
    for name in ("HF_TOKEN", "NAMED", "READ", "OTHER"):
        monkeypatch.setenv(name, SECRET)

    output = launch(*HOSTS, "--dry-run", "--env", "NAMED", "variables.a=${oc.env:READ}", f"variables.token={SECRET}")

    assert {"HF_TOKEN", "NAMED", "READ", "OTHER"} & set(output.split()) == {"HF_TOKEN", "NAMED", "READ"}
    assert SECRET not in output


def test_an_sbatch_script_hands_on_overrides_as_written(launch):
    overrides = [f"variables.a={AWKWARD}", "variables.b=|\n one\n #SBATCH --nodes=9"]
    head = launch(*SLURM, "--dry-run", *overrides).removesuffix(slurm.BODY)

    words = subprocess.check_output(["bash", "-c", head + 'printf "%s\\0" "${train[@]}"'], text=True).split("\0")

    assert words == [sys.executable, "-m", "llmft", "train", "--", "train.yaml", *overrides, ""]


@pytest.mark.parametrize(
    ("arguments", "given", "ranks"),
    [
        ([], "", 1),
        ([], "SLURM_GPUS_ON_NODE=8", 8),
        ([], "SLURM_GPUS_ON_NODE=8 SLURM_GPUS_PER_NODE=h100:4", 4),
        (["-n", "2"], "SLURM_GPUS_ON_NODE=8", 2),
    ],
)
def test_an_sbatch_script_starts_a_rank_for_each_gpu_asked_for(launch, arguments, given, ranks):
    head = launch(*SLURM, "--dry-run", *arguments).partition("trap :")[0]
    script = f"scontrol() {{ :; }}; SLURM_JOB_NUM_NODES=3 {given}\n{head}\necho $LOCAL_WORLD_SIZE $WORLD_SIZE"

    output = subprocess.check_output(["bash", "-c", script], env={"PATH": os.defpath}, text=True)

    assert output == f"{ranks} {3 * ranks}\n"


def test_a_job_that_cannot_resume_is_not_requeued(launch):
    script = launch(*SLURM, "--dry-run", "save_interval=never")

    assert "#SBATCH --no-requeue" in script
    assert "--requeue" not in script
    assert "--signal" not in script


def test_a_job_that_asks_for_cores_does_not_take_whole_nodes(launch):
    assert "--exclusive" in launch(*SLURM, "--dry-run")
    assert "--exclusive" not in launch(*SLURM, "--dry-run", "--sbatch", "cpus-per-task=8")


@pytest.mark.parametrize(
    ("option", "takes_all"), [("mem=8G", False), ("mem-per-gpu=8G", False), ("mem-bind=local", True)]
)
def test_a_job_takes_all_memory_unless_it_asks_for_an_amount(launch, option, takes_all):
    assert ("#SBATCH --mem=0" in launch(*SLURM, "--dry-run", "--sbatch", option)) == takes_all


def test_the_plain_script_runs_a_job_as_the_written_one_does():
    assert (ROOT / "scripts" / "train.sbatch").read_text().endswith(slurm.BODY)


def test_a_run_file_parses_and_gives_the_same_config(launch, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    Path("train.yaml").write_text(CONFIG + "tokenizer:\n  kwargs:\n    token: ${oc.env:HF_TOKEN}\n")
    override = f"variables.a={AWKWARD}"

    launch(*MCLI, "--nodes", "2", "--cluster", "c1", override)

    run = parsed_run("my-run.mcli.yaml")
    assert (run.name, run.compute) == ("my-run", {"gpus": 16, "cluster": "c1"})
    assert run.scheduling == {"max_retries": 2, "retry_on_system_failure": True}
    assert run.integrations == [{"integration_type": "git_repo", "git_repo": "me/llmft", "git_branch": "main"}]
    assert shlex.split(run.command)[-4:] == ["llmft", "train", mcli.PARAMETERS, override]
    assert load_config(run.parameters) == load_config("train.yaml")
    assert SECRET not in Path("my-run.mcli.yaml").read_text()


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_the_mcli_examples_parse_and_hold_a_valid_config(name):
    run = parsed_run(ROOT / "yamls" / "mcli" / f"{name}.yaml")

    assert run.scheduling["retry_on_system_failure"]
    assert run.command.endswith(f"llmft train {mcli.PARAMETERS}")
    assert load_config(run.parameters).save_folder.startswith("s3://")


def test_only_our_own_file_is_replaced(launch):
    launch(*MCLI)
    launch(*MCLI, "--nodes", "3")
    assert parsed_run("my-run.mcli.yaml").compute["gpus"] == 24

    Path("my-run.mcli.yaml").write_text("mine")

    assert "would be overwritten" in launch(*MCLI, status=2)
    assert Path("my-run.mcli.yaml").read_text() == "mine"


@pytest.mark.parametrize("way", [SLURM, MCLI], ids=lambda way: way[0])
@pytest.mark.parametrize(
    "overrides",
    [
        [f"tokenizer.kwargs.token={SECRET}"],
        [f"tokenizer.kwargs={{token: {SECRET}}}"],
        [f"variables.a={SECRET}", "tokenizer.kwargs.token=${variables.a}"],
        [f"tokenizer.kwargs.token={SECRET}", "tokenizer.kwargs.token=null"],
        [f"variables.url=https://me:{SECRET}@example.com"],
        [f"variables.url=https://me:{SECRET}@example.com/${{seed}}", "seed=1"],
        [f"tokenizer.kwargs.token=${{oc.env:PYTHONPATH,{SECRET}}}"],
    ],
)
def test_a_secret_is_not_written_into_a_jobs_file(launch, way, overrides):
    error = launch(*way, "--dry-run", *overrides, status=2)

    assert "this secret would be saved" in error
    assert SECRET not in error


@pytest.mark.parametrize(
    "override",
    [
        "load_path={folder}/first",
        "variables.url=https://me:${oc.env:HF_TOKEN}@example.com",
        "variables.authorization=Bearer ${oc.env:HF_TOKEN}",
        "tokenizer.kwargs.token=${oc.env:HF_TOKEN, null}",
        "tokenizer.kwargs.token=${oc.env:HF_TOKEN,''}",
        "tokenizer.kwargs.token=${oc.env:NOT_SET,${oc.env:HF_TOKEN}}",
    ],
)
def test_a_reference_or_the_working_directory_is_no_secret(launch, override, monkeypatch, tmp_path):
    monkeypatch.setenv("PWD", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", SECRET)
    override = override.replace("{folder}", str(tmp_path))

    assert shlex.quote(override) in launch(*SLURM, "--dry-run", "--sbatch", "export=ALL,HF_TOKEN", override)


def test_a_secret_in_the_yaml_is_not_copied_into_a_run_file(launch):
    Path("train.yaml").write_text(CONFIG + f"tokenizer: {{kwargs: {{token: {SECRET}}}}}")

    assert "tokenizer.kwargs.token: this secret" in launch(*MCLI, "tokenizer.kwargs.token=null", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*HOSTS, "sead=1"], "did you mean seed?"),
        (["--hosts", "a,,b"], "--hosts: write names"),
        (["--hosts", ""], "--hosts: write names"),
        (["--hosts=-v"], "--hosts: write names"),
        (["--hosts", "a,b,a"], "a stands twice"),
        ([*HOSTS, "--nodes", "2"], "--nodes: it has an effect only with --slurm or --mcli"),
        ([*HOSTS, "-n", "0"], "use 1 or more"),
        ([*HOSTS, "--env", "NOT_SET=1"], "--env NOT_SET: export"),
        ([*HOSTS, "--ssh", "ssh 'x"], "No closing quotation"),
        ([*HOSTS, "--max-restarts", "1", "autoresume=false"], "a restart cannot resume"),
        ([*SLURM, "--sbatch", "time=5"], "no time to train"),
        ([*SLURM, "--sbatch", "time=0-0:6"], "no time to train"),
        ([*SLURM, "--sbatch", "ntasks=8"], "a node runs one task"),
        ([*SLURM, "--sbatch", "comment=a\nb"], "on one line"),
        ([*SLURM, "--sbatch", f"export=ALL,HF_TOKEN={SECRET}"], "--sbatch: this secret would be saved"),
        (["--mcli"], "say where the run finds llmft"),
        (["--mcli", "--repo", "a b"], "OWNER/NAME"),
        ([*MCLI, "save_folder=runs/x"], "name s3://"),
    ],
)
def test_wrong_input_gets_one_message(launch, arguments, message):
    error = launch(*arguments, "--dry-run", status=2)

    assert message in error
    assert error.count("\n") == 1
