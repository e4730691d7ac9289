"""Races llmft against TRL and stock Composer on one GPU, each in a process of its own. Nothing is downloaded."""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
import transformers
from benchmarking.limit import card_flops, flops_a_token
from benchmarking.stopwatch import WARM_UP_STEPS, Stopwatch
from benchmarking.work import WORKS, Work

TUNED_TRL = ("trl-tuned", "trl-grouped-experts", "trl-recomputing", "trl-padded", "trl-long")
# Name: the module that trains, and its arguments.
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "llmft": ("with_llmft", {}),
    "llmft-compiled": ("with_llmft", {"compile": True}),
    "llmft-fixed": ("with_llmft", {"measures_budget": False}),
    "llmft-fp8": ("with_llmft", {"precision": "amp_fp8"}),
    "llmft-full-shard": ("with_llmft", {"sharding_strategy": "FULL_SHARD"}),
    "trl-tuned": ("with_trl", {"tuned": True}),
    "trl-grouped-experts": ("with_trl", {"tuned": True, "liger_experts": False}),
    "trl-recomputing": ("with_trl", {"tuned": True, "liger_experts": False, "recomputes": True}),
    "trl-padded": ("with_trl", {"tuned": True, "packs": False}),
    "trl-long": ("with_trl", {"tuned": True, "packs": False, "recomputes": True}),
    "llmft-8bit": ("with_llmft", {"optimizer": "adamw_8bit"}),
    "llmft-saving": ("with_llmft", {"saves": True}),
    "trl-default": ("with_trl", {}),
    "composer": ("with_composer", {}),
}
# fp8 needs torchao and a recent card.
BY_DEFAULT = [name for name in CONTENDERS if name != "llmft-fp8"]


def runs_of(contenders: list[str], work: Work) -> dict[str, tuple[str, Work]]:
    """By name. Tuned TRL runs once for each microbatch size."""
    runs = {}
    is_long = work.examples_per_step == 1
    may_gain = {"trl-tuned": not is_long, "trl-padded": not work.packs_anywhere, "trl-long": is_long}
    for contender in contenders:
        if contender not in TUNED_TRL:
            runs[contender] = contender, work
        elif may_gain.get(contender, work.has_experts):
            # Recomputing pays only if the room that it gains is used.
            for size in (size * (4 if contender == "trl-recomputing" else 1) for size in work.microbatch_sizes):
                runs[f"{contender} at {size:,}"] = contender, dataclasses.replace(work, microbatch_sizes=(size,))
        else:
            print(f"{contender} is left out: it cannot gain on this work.", file=sys.stderr)
    return runs


def best_of_tuned_trl(results: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    tuned = [result for name, result in results.items() if name.startswith(TUNED_TRL)]
    return max(tuned, key=lambda result: result["tokens_per_second"], default=None)


def import_contender(contender: str) -> None:
    importlib.import_module(f"benchmarking.{CONTENDERS[contender][0]}")
    if CONTENDERS[contender][0] != "with_trl":
        # Composer's model class imports every architecture.
        list(transformers.MODEL_FOR_CAUSAL_LM_MAPPING.values())


def measure(contender: str, work: Work, steps: int) -> dict[str, Any]:
    module, arguments = CONTENDERS[contender]
    stopwatch = Stopwatch(steps)
    with tempfile.TemporaryDirectory() as folder:
        importlib.import_module(f"benchmarking.{module}").train(work, steps, Path(folder), stopwatch, **arguments)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    on_gpu, rate = torch.cuda.is_available(), stopwatch.tokens_per_second()
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "tokens_per_second": rate,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
        "share_of_peak": rate * flops_a_token(work, steps) / card_flops(),
        "seconds_to_first_step": stopwatch.steps[0][1],
        "steps": stopwatch.steps,
        "blocking_save_seconds": stopwatch.blocking_save_seconds,
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| Contender | Device | Tokens/s | Against tuned TRL | Of the card's peak | Peak GiB | First step |",
        "|---" * 7 + "|",
    ]
    baseline = best_of_tuned_trl(results)
    for name, result in results.items():
        rate = result["tokens_per_second"]
        ratio = f"{rate / baseline['tokens_per_second']:.2f}" if baseline else ""
        peak = "" if result["peak_gib"] is None else f"{result['peak_gib']:.1f}"
        share, start = f"{result['share_of_peak']:.0%}", f"{result['seconds_to_first_step']:.0f} s"
        lines.append(f"| {name} | {result['device']} | {rate:,.0f} | {ratio} | {share} | {peak} | {start} |")
    return "\n".join(lines)


def cost_of_saving(saving: dict[str, Any], plain: dict[str, Any]) -> str:
    """Against the run that does not save. The two have the same rows until the save."""
    steps, until_save = saving["steps"], len(plain["steps"])
    set_up = sum(seconds for _, seconds in steps[1:until_save]) - sum(seconds for _, seconds in plain["steps"][1:])
    stall = sum(seconds - tokens / plain["tokens_per_second"] for tokens, seconds in steps[until_save:])
    return (
        f"A blocking save takes {saving['blocking_save_seconds']:.2f} s. One in the background stalls training for "
        f"{stall:.2f} s, after {set_up:.2f} s once a run for its buffers."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKS, default="1b-full")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=BY_DEFAULT)
    parser.add_argument("--steps", type=int, default=24, help=f"the first {WARM_UP_STEPS} are not timed")
    parser.add_argument("--microbatch-tokens", type=int, nargs="+", help="in place of the work's own sizes")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be above {WARM_UP_STEPS}")

    work = WORKS[arguments.work]
    work = dataclasses.replace(work, microbatch_sizes=tuple(arguments.microbatch_tokens or work.microbatch_sizes))
    runs = runs_of(arguments.contenders, work)
    processes = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in runs}
    # Side by side, and all over before any timing.
    wait([process.submit(import_contender, runs[name][0]) for name, process in processes.items()])
    results = {}
    for name, process in processes.items():
        print(f"== {name}", flush=True)
        with process:
            try:
                results[name] = process.submit(measure, *runs[name], arguments.steps).result()
            except Exception as error:
                print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    print(table(results))
    if results.keys() >= {"llmft", "llmft-saving"}:
        print(f"\n{cost_of_saving(results['llmft-saving'], results['llmft'])}")
    sys.exit(len(results) < len(runs))


if __name__ == "__main__":
    main()
