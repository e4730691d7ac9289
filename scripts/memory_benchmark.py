"""Trains large shapes within memory limits on one GPU, and compares `llmft plan` with what they took."""

import argparse
import json
import multiprocessing
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import composer
import psutil
import torch
import transformers
from benchmarking.long_job import LONG_JOB, StopEarly
from benchmarking.memory_cases import ARCHITECTURES, CASES, Case
from benchmarking.random_model import quick_random_model
from benchmarking.stopwatch import Stopwatch
from benchmarking.work import LEARNING_RATE, MAX_SEQ_LEN, random_rows

import llmft
from llmft.config.units import GIB, parse_size
from llmft.dry_run.plan import plan_memory
from llmft.memory.budget import Budget
from llmft.memory.forecast import Machine
from llmft.memory.trials import TRAINING


class Rounds(composer.Callback):
    """Each round has the same steps, and times all but its first.

    The first round has the run's own budget. After any fixed ones so has the last, which is as warm as they were.
    """

    def __init__(self, recipe: llmft.Recipe, fixed_budgets: tuple[Budget, ...], steps: int):
        self.recipe, self.waiting, self.stopwatch = recipe, list(fixed_budgets), Stopwatch(steps)
        self.results: list[dict[str, Any]] = []

    def batch_start(self, state: composer.State, logger: composer.Logger) -> None:
        if state.timestamp.batch.value % self.stopwatch.timed_steps == 0:
            if self.results:
                self.recipe.microbatching.use(state, self.waiting.pop(0))
            elif self.waiting:
                self.waiting.append(self.recipe.microbatching.budgets[TRAINING])
            self.budget = self.recipe.microbatching.budgets[TRAINING]

    def batch_end(self, state: composer.State, logger: composer.Logger) -> None:
        assert state.previous_timestamp is not None
        self.stopwatch.step_ended(state.timestamp.token.value - state.previous_timestamp.token.value)
        if state.timestamp.batch.value % self.stopwatch.timed_steps == 0:
            tokens, seconds = map(sum, zip(*self.stopwatch.steps[1 - self.stopwatch.timed_steps :], strict=True))
            fitted = self.budget == self.recipe.microbatching.budgets[TRAINING]
            self.results.append(
                vars(self.budget) | {"tokens_per_second": tokens / seconds, "fitted": fitted} | gpu_peak()
            )


def gpu_peak() -> dict[str, int]:
    """That of the tensors, with what CUDA holds beside torch's allocator. Nothing else may be using the GPU."""
    if not torch.cuda.is_available():
        return {"gpu": 0}
    free, total = torch.cuda.mem_get_info()
    tensors = torch.cuda.max_memory_allocated()
    return {"gpu": tensors + total - free - torch.cuda.memory_reserved(), "gpu_tensors": tensors}


def watch_host(peak: list[int]) -> None:
    """Anonymous memory, pinned included."""
    while True:
        memory = psutil.Process().memory_info()
        peak[0] = max(peak[0], memory.rss - memory.shared)
        time.sleep(0.05)


def write_job(case: Case, steps: int, folder: Path) -> llmft.Config:
    architecture = ARCHITECTURES[case.architecture]
    architecture.max_position_embeddings = longest = max(case.length or 0, MAX_SEQ_LEN)
    architecture.save_pretrained(folder / "model")
    rows = random_rows(steps * case.examples_per_step, architecture.vocab_size, case.length)
    if case.examples_per_step == 1:
        # The first step is only to make the optimizer's state, and at full length it would take minutes.
        rows[:1] = random_rows(1, architecture.vocab_size)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = LONG_JOB | {
        "model": {"pretrained_model_name_or_path": str(folder / "model"), "pretrained": False},
        "train_loader": {"dataset": {"path": str(folder / "train.jsonl"), "shuffle": False}},
        "max_seq_len": longest,
        "global_train_batch_size": case.examples_per_step,
        "optimizer": {"lr": LEARNING_RATE},
        "fsdp_config": {"offload_path": str(folder) if "fsdp_config.offload=nvme" in case.overrides else None},
        "save_folder": str(folder / "run"),
    }
    return llmft.load_config(config, case.overrides)


def measure(name: str, steps: int) -> dict[str, Any]:
    class Measured(llmft.Recipe):
        def build_model(self) -> llmft.CausalLM:
            return quick_random_model(self)

        def build_callbacks(self) -> list[composer.Callback]:
            self.rounds = Rounds(self, fixed := CASES[name].fixed_budgets, steps)
            return [self.rounds, StopEarly(steps * (len(fixed) + 2 if fixed else 1))]

    host = [0]
    threading.Thread(target=watch_host, args=[host], daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        config = write_job(CASES[name], steps, Path(folder))
        recipe = Measured(config)
        recipe.run()
        on_gpu = torch.cuda.is_available()
        limit = parse_size(config.max_device_memory or "") or (torch.cuda.mem_get_info()[1] if on_gpu else 80 * GIB)
        plan = plan_memory(config, 1, Machine(limit, psutil.virtual_memory().total))
        records = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    own, *fixed = recipe.rounds.results
    return own | {
        "tokens_per_second": (fixed.pop() if fixed else own)["tokens_per_second"],
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "host": host[0],
        "gpu_reserved": torch.cuda.max_memory_reserved() if on_gpu else 0,
        "plan": plan,
        "fixed": fixed,
        "losses": [record["loss"] for record in records][:steps],
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| Case | Microbatch | Recomputed | Tokens/s | Of the best fixed | Host GiB | GPU GiB | Planned | Off by |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for name, result in results.items():
        best = max((fixed["tokens_per_second"] for fixed in result["fixed"] if fixed["fitted"]), default=None)
        rate, gpu, planned = result["tokens_per_second"], result["gpu"], result["plan"]["gpu"]["total"]
        cells = [
            name,
            f"{result['tokens']:,}",
            result["recomputed"],
            f"{rate:,.0f}",
            f"{rate / best:.1%}" if best else "",
        ]
        cells += [f"{size / GIB:.1f}" for size in (result["host"], gpu, planned)]
        lines.append(f"| {' | '.join(map(str, cells))} | {planned / (gpu or planned) - 1:+.1%} |")
    return "\n".join(lines)


def import_models() -> None:
    # Composer's model class imports every architecture.
    list(transformers.MODEL_FOR_CAUSAL_LM_MAPPING.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[name for name in CASES if name != "tiny"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be 2 or more")

    processes = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in arguments.cases}
    # Side by side, and all over before any timing.
    wait([process.submit(import_models) for process in processes.values()])
    results = {}
    for name, process in processes.items():
        print(f"== {name}", flush=True)
        with process:
            try:
                results[name] = process.submit(measure, name, arguments.steps).result()
            except Exception as error:
                print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    print(table(results))
    sys.exit(len(results) < len(arguments.cases))


if __name__ == "__main__":
    main()
