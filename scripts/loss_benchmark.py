"""Trains on GSM8K by the plain path and the fast ones: from random weights, and then with LoRA on the plain result."""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from benchmarking.work import LORA

import llmft

PATHS = {
    "plain": ["precision=fp32", "packing=false", "fused_loss=false", "compile=false"],
    "bf16": ["precision=amp_bf16"],
    "bf16-compiled": ["precision=amp_bf16", "compile=true"],
    "fp8": ["precision=amp_fp8"],
}
FAST_PATHS = list(PATHS)[1:]
EVAL_ROWS = 200


def job(model: str, train: Path, test: Path, steps: int, folder: Path) -> dict[str, Any]:
    (folder / "eval.jsonl").write_bytes(b"".join(test.read_bytes().splitlines(keepends=True)[:EVAL_ROWS]))
    columns = {"prompt": "question", "response": "answer"}
    return {
        "model": {"pretrained_model_name_or_path": model, "pretrained": False},
        "train_loader": {"dataset": {"path": str(train), "columns": columns}},
        "eval_loader": {"dataset": {"path": str(folder / "eval.jsonl"), "columns": columns}},
        "max_duration": f"{steps}ba",
        "eval_interval": f"{steps}ba",
        "global_train_batch_size": 32,
        "optimizer": {"lr": 3e-4},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": f"{steps // 10}ba"},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "save_interval": "never",
    }


def with_adapter(config: dict[str, Any], base: Path) -> dict[str, Any]:
    model = {"pretrained_model_name_or_path": str(base), "peft_config": {"peft_type": "LORA", **LORA}}
    return config | {"model": model, "optimizer": {"lr": 1e-3}}


def losses(config: dict[str, Any], overrides: list[str], folder: Path) -> tuple[list[float], float]:
    """Each step's, and the last evaluation's."""
    llmft.Recipe(llmft.load_config(config | {"save_folder": str(folder)}, overrides)).run()
    torch.distributed.destroy_process_group()
    records = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    return [record["loss"] for record in records if "loss" in record], records[-1]["eval_loss"]


def compared(config: dict[str, Any], paths: list[str], folder: Path) -> str:
    results = {}
    for name in ["plain", *paths]:
        print(f"== {folder.name}, {name}", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(losses, config, PATHS[name], folder / name).result()
    return table(results)


def table(results: dict[str, tuple[list[float], float]]) -> str:
    lines = ["| Path | First loss | Last loss | Eval loss | Largest gap at any step |", "|---" * 5 + "|"]
    plain_steps, plain_eval = results["plain"]
    for name, (steps, evaluation) in results.items():
        ends = [(steps[-1], plain_steps[-1]), (evaluation, plain_eval)]
        cells = " | ".join(f"{loss:.4f} ({loss / plain - 1:+.2%})" for loss, plain in ends)
        gap = max(abs(loss / plain - 1) for loss, plain in zip(steps, plain_steps, strict=True))
        lines.append(f"| {name} | {steps[0]:.3f} | {cells} | {gap:.1%} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("test", type=Path, help="its test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its config and tokenizer")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--paths", nargs="+", choices=FAST_PATHS, default=FAST_PATHS, help="fp8 needs torchao")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = job(arguments.model, arguments.train, arguments.test, arguments.steps, folder)
        full = compared(config, arguments.paths, folder / "full")
        lora = compared(with_adapter(config, folder / "full/plain/hf"), arguments.paths, folder / "lora")
    print(f"All weights:\n\n{full}\n\nLoRA:\n\n{lora}")


if __name__ == "__main__":
    main()
