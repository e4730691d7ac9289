"""Races whole jobs on one GPU, from the command to the export, with cold caches: llmft, tuned TRL and Unsloth."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarking.stopwatch import WARM_UP_STEPS
from benchmarking.work import LEARNING_RATE, WORKS, Work, numbered_tokenizer

from llmft.config.units import GIB
from llmft.hardware.device_memory import outside_the_allocator

QUANTIZED = {"8b-qlora": "8b-lora", "tiny-qlora": "tiny-lora"}
CONTENDERS = ("llmft", "trl", "unsloth", "unsloth-recomputing")
_CACHES = ("LLMFT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "UNSLOTH_COMPILE_LOCATION", "HF_HOME")


def write_inputs(work: Work, steps: int, folder: Path) -> None:
    work.model().bfloat16().save_pretrained(folder / "model")
    numbered_tokenizer(work.shape["vocab_size"]).save_pretrained(folder / "model")
    (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in work.rows(steps)))


def llmft_command(arguments: argparse.Namespace, work: Work, inputs: Path, folder: Path) -> list[str]:
    model = {
        "pretrained_model_name_or_path": str(inputs / "model"),
        "peft_config": {"peft_type": "LORA", **work.lora} if work.trains_adapter else None,
        "quantization": "nf4" if arguments.work in QUANTIZED else None,
    }
    config = {
        "model": model,
        "max_seq_len": work.max_seq_len,
        "train_loader": {"dataset": {"path": str(inputs / "train.jsonl")}},
        "global_train_batch_size": work.examples_per_step,
        "optimizer": {"lr": LEARNING_RATE},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "max_device_memory": arguments.max_gib and f"{arguments.max_gib}GiB",
        "save_folder": str(folder),
    }
    (inputs / "train.yaml").write_text(json.dumps(config))
    return [sys.executable, "-m", "llmft", "train", "-n", "1", str(inputs / "train.yaml"), *arguments.set]


def commands(arguments: argparse.Namespace, name: str, inputs: Path, folder: Path) -> Iterator[tuple[str, list[str]]]:
    """A peer runs once for each microbatch size."""
    room = arguments.max_gib and int(arguments.max_gib * GIB - outside_the_allocator(1))
    job = {"work": name, "inputs": str(inputs), "folder": str(folder), "max_bytes": room}
    for contender in arguments.contenders:
        if contender == "llmft":
            yield contender, llmft_command(arguments, WORKS[name], inputs, folder)
            continue
        peer, _, recomputes = contender.partition("-")
        options = {"nf4": arguments.work in QUANTIZED, "recomputes": bool(recomputes)} if peer == "unsloth" else {}
        for tokens in arguments.microbatch_tokens or WORKS[name].microbatch_sizes:
            python = arguments.unsloth_python.absolute() if peer == "unsloth" else sys.executable
            settings = json.dumps(job | options | {"peer": peer, "tokens": tokens})
            yield f"{contender} at {tokens:,}", [str(python), "-m", "benchmarking.peer_job", settings]


def measure(command: list[str], folder: Path) -> str | None:
    """Its cells of the table, or None if it has failed."""
    with tempfile.TemporaryDirectory() as caches:
        paths = os.pathsep.join(filter(None, [str(Path(__file__).absolute().parent), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
        settings |= {name: f"{caches}/{name.lower()}" for name in _CACHES}
        started = time.perf_counter()
        if subprocess.run(command, env=os.environ | settings, stdout=sys.stderr).returncode:
            return None
        seconds = time.perf_counter() - started
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = [record for record in records if "tokens_per_second" in record]
    rate = statistics.median(step["tokens_per_second"] for step in steps[WARM_UP_STEPS:] or steps)
    peak = max(step.get("peak_memory_bytes") or 0 for step in steps) / GIB
    return f"{seconds:.1f} | {rate:,.0f} | {f'{peak:.1f}' if peak else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=[*WORKS, *QUANTIZED], default="8b-lora")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["llmft", "trl"])
    parser.add_argument("--unsloth-python", type=Path, help="that of Unsloth's own environment")
    parser.add_argument("--steps", type=int, default=100, help="llmft's; a peer gets the same rows")
    parser.add_argument("--microbatch-tokens", type=int, nargs="+", help="the peers', in place of the work's own")
    parser.add_argument("--max-gib", type=int, help="of the GPU, for each contender")
    parser.add_argument("--set", metavar="key=value", nargs="+", default=[], help="overrides for llmft")
    arguments = parser.parse_args()
    if any("unsloth" in name for name in arguments.contenders) != bool(arguments.unsloth_python):
        parser.error("--unsloth-python and an unsloth among --contenders need each other")
    if arguments.work in QUANTIZED and "trl" in arguments.contenders:
        parser.error("TRL is not raced in NF4; name the others in --contenders")

    name, results = QUANTIZED.get(arguments.work, arguments.work), {}
    with tempfile.TemporaryDirectory() as scratch:
        inputs, folder = Path(scratch, "inputs"), Path(scratch, "run")
        # In a process that gives the GPU back.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(write_inputs, WORKS[name], arguments.steps, inputs).result()
        for contender, command in commands(arguments, name, inputs, folder):
            print(f"== {contender}", file=sys.stderr, flush=True)
            results[contender] = measure(command, folder)
            shutil.rmtree(folder, ignore_errors=True)
    print("| Contender | Seconds | Tokens/s | Peak GiB |\n|---|---|---|---|")
    for contender, cells in results.items():
        print(f"| {contender} | {cells or 'Failed | |'} |")
    sys.exit(None in results.values())


if __name__ == "__main__":
    main()
