"""Trains a short LoRA run on GSM8K, and measures how much of its gain the merged export keeps."""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import llmft

EVAL_ROWS = 48


def job(model: str, train: Path, test: Path, rate: float, folder: Path) -> dict[str, Any]:
    (folder / "eval.jsonl").write_bytes(b"".join(test.read_bytes().splitlines(keepends=True)[:EVAL_ROWS]))
    columns, adapter = {"prompt": "question", "response": "answer"}, {"r": 16, "target_modules": "all-linear"}
    return {
        "model": {"pretrained_model_name_or_path": model, "peft_config": {"peft_type": "LORA"} | adapter},
        "train_loader": {"dataset": {"path": str(train), "columns": columns}},
        "eval_loader": {"dataset": {"path": str(folder / "eval.jsonl"), "columns": columns}},
        "max_duration": "12ba",
        "global_train_batch_size": 4,
        "optimizer": {"lr": rate},
        "precision": "fp32",
        "eval_first": True,
        "save_folder": str(folder / "run"),
    }


def train(config: dict[str, Any]) -> list[Any]:
    """Returns the evaluation's examples."""
    (recipe := llmft.Recipe(llmft.load_config(config))).run()
    torch.distributed.destroy_process_group()
    return list(recipe.steps["eval_loader"].dataset)


@torch.no_grad()
def plain_loss(folder: Path, examples: list[Any], rounded_to: torch.dtype) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters():
        weight.copy_(weight.to(rounded_to))
    total = 0.0
    for example in examples:
        ids, labels = (torch.tensor(values[None]).long() for values in (example.input_ids, example.labels))
        total += model(ids, labels=labels).loss.item() * example.num_targets
    return total / sum(example.num_targets for example in examples)


def row(config: dict[str, Any], folder: Path) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        examples = process.submit(train, config).result()
    records = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    before, after = (record["eval_loss"] for record in records if "eval_loss" in record)
    for dtype in ("auto", "float32"):
        export = ["export", str(folder / "run"), "--out", str(folder / dtype), "--dtype", dtype]
        subprocess.run([sys.executable, "-m", "llmft", *export], check=True)
    is_same = len({(folder / name / "model.safetensors").read_bytes() for name in ("run/hf", "auto")}) == 1
    losses = (plain_loss(folder / name, examples, torch.bfloat16) for name in ("run/hf", "float32"))
    shares = " | ".join(f"{(before - loss) / (before - after):.1%}" for loss in losses)
    return f"| {config['optimizer']['lr']:g} | {before:.4f} to {after:.4f} | {shares} | {is_same} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("test", type=Path, help="its test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with bf16 weights")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-5, 2e-4])
    arguments = parser.parse_args()

    lines = ["| Rate | Eval loss | Gain kept | With nearest values | Same bits by hand |", "|---" * 5 + "|"]
    for rate in arguments.rates:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(row(job(arguments.model, arguments.train, arguments.test, rate, Path(folder)), Path(folder)))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
