"""Writes an sbatch script that saves before the time limit and requeues itself, and submits it."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from llmft.launch.job_files import MARK, write_job_file
from llmft.runtime import ConfigError, RunError

SECONDS_TO_SAVE = 300
# Slurm may send its signal this much early.
_SECONDS_EARLY = 60
_OURS = {
    "nodes": "use --nodes",
    "gpus-per-node": "use --gpus-per-node",
    "signal": "use --save-seconds",
    "ntasks": "a node runs one task, which starts its ranks; use -n",
    "ntasks-per-node": "a node runs one task, which starts its ranks; use -n",
    "chdir": "the job runs in this working directory; launch from the other one",
    "requeue": "a job that can resume is requeued already; remove it",
    "wrap": "the script is the job; remove it",
    "array": "the jobs would share one save_folder; launch each by itself",
}
# scripts/train.sbatch has the same lines, for those who keep a script of their own.
BODY = """\
LLMFT_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd,)
export LLMFT_NODES MASTER_ADDR=${LLMFT_NODES%%,*} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
gpus=${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}  # such as 8, or h100:8
export LOCAL_WORLD_SIZE=${RANKS_PER_NODE:-${gpus##*:}}
export WORLD_SIZE=$((SLURM_JOB_NUM_NODES * LOCAL_WORLD_SIZE))

# This script must outlast a SIGTERM, or Slurm would end the ranks in the middle of their save.
trap : TERM
# --wait: a node that has ended gives the others a minute to follow.
srun --cpu-bind=none --kill-on-bad-exit=0 --wait=60 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \\
    bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' llmft "${train[@]}"
status=$?

# 143: stopped by a signal, after saving. A job that was cancelled is no longer RUNNING.
if [ "$status" = 143 ] && [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def sbatch_options(
    name: str, nodes: int, gpus_per_node: int | None, save_seconds: int, extra: Sequence[str]
) -> dict[str, str | None]:
    """`extra` are the user's, as `KEY=VALUE` or `KEY`."""
    given = dict(_parsed(option) for option in extra)
    if (limit := _seconds(given.get("time") or "")) and limit <= save_seconds + _SECONDS_EARLY:
        raise ConfigError(
            f"--sbatch time: the job stops up to {save_seconds + _SECONDS_EARLY} s before its limit, to save, which "
            "leaves no time to train; raise it, or lower --save-seconds."
        )
    options: dict[str, str | None] = {"job-name": name, "nodes": str(nodes), "ntasks-per-node": "1"}
    options |= {"gpus-per-node": str(gpus_per_node)} if gpus_per_node else {}
    # Left alone, Slurm would give all of a node's ranks one core.
    if given.keys().isdisjoint({"cpus-per-task", "cpus-per-gpu", "oversubscribe"}):
        asks_for_memory = given.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}
        options |= {"exclusive": None} | ({} if asks_for_memory else {"mem": "0"})
    options |= {"signal": f"USR1@{save_seconds}", "requeue": None, "output": "%x-%j.log", "open-mode": "append"}
    return options | given


def sbatch_script(options: dict[str, str | None], ranks_per_node: int | None, arguments: Sequence[str]) -> str:
    lines = ["#!/bin/bash", MARK]
    lines += [f"#SBATCH --{key}{'' if value is None else '=' + _quoted(value)}" for key, value in options.items()]
    lines += ["", f"cd {shlex.quote(str(Path.cwd()))} || exit"]
    lines += [f"train=({shlex.join([sys.executable, '-m', 'llmft', 'train', '--', *arguments])})"]
    lines += [f"RANKS_PER_NODE={ranks_per_node or ''}", "", BODY]
    return "\n".join(lines)


def submit(path: Path, script: str) -> str:
    """The job's id."""
    if shutil.which("sbatch") is None:
        raise ConfigError(
            "--slurm: sbatch is not on the path; launch from a login node, or see the script by --dry-run."
        )
    write_job_file(path, script)
    result = subprocess.run(["sbatch", "--parsable", str(path)], capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"Slurm did not take {path} ({' '.join(result.stderr.split())}); check the --sbatch options.")
    print(result.stderr, end="", file=sys.stderr)
    return result.stdout.strip().partition(";")[0]


def _parsed(option: str) -> tuple[str, str | None]:
    key, equals, value = option.removeprefix("--").partition("=")
    if not re.fullmatch(r"[a-z][a-z-]+", key) or not value.isprintable():
        raise ConfigError("--sbatch: write one of sbatch's long options on one line, such as --sbatch time=4:00:00.")
    if key in _OURS:
        raise ConfigError(f"--sbatch {key}: {_OURS[key]}.")
    return key, value if equals else None


def _quoted(value: str) -> str:
    """As sbatch reads a directive, which is not as a shell would."""
    return value if re.fullmatch(r"[\w%@:.,/+=-]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _seconds(limit: str) -> int | None:
    """Of `M`, `M:S`, `H:M:S` or `D-H[:M[:S]]`. None for anything else, which is left to sbatch."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
