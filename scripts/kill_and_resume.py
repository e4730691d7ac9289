"""Kills a training job at random moments, on changing world sizes, and compares its end with an unbroken run's."""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import composer
import psutil
import transformers

TRAIN = Path(__file__).parents[1] / "train.py"
TOLERANCE = 1e-3
STEPS_A_KILL = 8
# Each moment: what the kill waits for, and the longest random delay after that, in seconds.
MOMENTS = {"save": 0.03, "step": 0.3, "start-up": 1.0}


class NoteExamples(composer.Callback):
    """Keeps its own account of each step's examples, outside anything that a checkpoint restores."""

    def batch_start(self, state: composer.State, logger: composer.Logger) -> None:
        examples = [example.input_ids.tolist() for example in state.batch]
        with open(f"examples-{os.getppid()}-{os.environ['RANK']}.jsonl", "a") as file:
            file.write(json.dumps([state.timestamp.batch.value + 1, examples]) + "\n")


def write_job(folder: Path, steps: int, optimizer: str) -> None:
    rng = random.Random(0)
    folder.mkdir()
    sizes: dict[str, Any] = {
        "hidden_size": 64,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    transformers.LlamaConfig(vocab_size=131, **sizes).save_pretrained(folder / "model")
    rows = ({"input_ids": [rng.randrange(131) for _ in range(rng.randint(4, 40))]} for _ in range(200))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": {"pretrained_model_name_or_path": "model", "pretrained": False},
        "train_loader": {"dataset": {"path": "rows.jsonl"}},
        "global_train_batch_size": 7,
        "max_duration": f"{steps}ba",
        "optimizer": {"name": optimizer, "lr": 3e-4},
        "callbacks": {f"{Path(__file__).stem}.NoteExamples": {}},
        "save_folder": "run",
        "save_interval": "2ba",
    }
    (folder / "train.yaml").write_text(json.dumps(config))


def launch(folder: Path, ranks: int) -> subprocess.Popen:
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with (folder / "output").open("w") as output:
        return subprocess.Popen(
            [sys.executable, "-m", "composer", "-n", str(ranks), TRAIN, "train.yaml"],
            cwd=folder,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def kill_once(folder: Path, rng: random.Random) -> str:
    """Start the job and kill it. Returns what was done."""
    ranks, [moment] = rng.randint(1, 3), rng.choices(list(MOMENTS), [5, 4, 1])
    victim, delay = rng.choice([None, rng.randrange(ranks)]), rng.uniform(0, MOMENTS[moment])
    steps_first = rng.randint(1, STEPS_A_KILL)
    job = launch(folder, ranks)

    def is_training() -> bool:
        notes = folder / f"examples-{job.pid}-0.jsonl"
        return notes.exists() and notes.read_text().count("\n") >= steps_first

    def is_saving() -> bool:
        return is_training() and any(folder.glob("run/checkpoints/.*.partial"))

    conditions: dict[str, Callable[[], bool]] = {
        "save": is_saving,
        "step": is_training,
        "start-up": lambda: "Training data" in (folder / "output").read_text(),
    }
    try:
        while not conditions[moment]():
            if job.poll() is not None:
                sys.exit(f"The job ended by itself, with status {job.returncode}:\n{(folder / 'output').read_text()}")
            time.sleep(0.003)
        processes = {int(rank.environ()["RANK"]): rank for rank in psutil.Process(job.pid).children()}
        time.sleep(delay)
        if victim is not None:
            processes[victim].kill()
            job.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    if "is damaged" in (output := (folder / "output").read_text()):
        sys.exit(f"A kill has damaged a checkpoint:\n{output}")
    left = " ".join(sorted(path.name for path in folder.glob("run/checkpoints/*")))
    return f"{'the job' if victim is None else f'rank {victim}'} of {ranks}, aiming at a {moment}; left: {left}"


def finish(folder: Path, ranks: int) -> tuple[list[dict[str, Any]], dict[int, set[tuple[int, ...]]]]:
    """The run's records, and for each step every example that any attempt at it has seen."""
    if launch(folder, ranks).wait():
        sys.exit(f"The job failed:\n{(folder / 'output').read_text()}")
    examples: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for path in folder.glob("examples-*.jsonl"):
        for step, rows in map(json.loads, path.read_text().splitlines()):
            examples[step].update(map(tuple, rows))
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()], examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--optimizer", default="adamw_8bit")
    arguments = parser.parse_args()
    rng, steps = random.Random(arguments.seed), STEPS_A_KILL * (arguments.kills + 10)

    with tempfile.TemporaryDirectory() as root:
        killed, unbroken = Path(root, "killed"), Path(root, "unbroken")
        for folder in (killed, unbroken):
            write_job(folder, steps, arguments.optimizer)
        for number in range(1, arguments.kills + 1):
            print(f"kill {number}: {kill_once(killed, rng)}", flush=True)
        (records, examples), (expected, expected_examples) = finish(killed, 2), finish(unbroken, 1)

    for key in ("step", "lr", "tokens"):
        if [record[key] for record in records] != [record[key] for record in expected]:
            sys.exit(f"metrics.jsonl differs from the unbroken run's in {key}.")
    if examples != expected_examples:
        sys.exit("The examples differ from the unbroken run's.")
    gap = max(abs(record["loss"] - other["loss"]) for record, other in zip(records, expected, strict=True))
    print(f"{steps} steps with the unbroken run's examples. The largest gap in loss is {gap:.1e}.")
    sys.exit(not gap <= TOLERANCE)


if __name__ == "__main__":
    main()
