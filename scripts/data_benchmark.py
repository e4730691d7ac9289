"""Times the preparation of generated chats against TRL's, each in a process of its own, on the same cores."""

import argparse
import json
import multiprocessing
import os
import random
import string
import tempfile
import threading
import time
import types
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import transformers

MAX_SEQ_LEN = 2048
# TRL finds the replies by these markers. llmft does not need them.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}{% else %}{{ message.content }}<|im_end|>"
    "{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_chats(path: Path, count: int, tokenizer: Any) -> None:
    """One to three exchanges, of words from the tokenizer's vocabulary at their natural frequencies."""
    rng = random.Random(0)
    words = [word for word in map(tokenizer.decode, range(20_000)) if word[1:].isalpha() and word[0] == " "]
    text = rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=10**6)
    text = [word + (rng.choice(string.punctuation[:14]) if rng.random() < 0.1 else "") for word in text]

    def message(role: str, most_words: int) -> dict[str, str]:
        start = rng.randrange(len(text) - most_words)
        return {"role": role, "content": "".join(text[start : start + rng.randint(5, most_words)]).strip()}

    with path.open("w") as file:
        for _ in range(count):
            turns = [turn for _ in range(rng.randint(1, 3)) for turn in (("user", 60), ("assistant", 200))]
            file.write(json.dumps({"messages": [message(*turn) for turn in turns]}) + "\n")


def with_llmft(path: Path, tokenizer: Any, cores: int) -> Callable[[], int]:
    from llmft.config import DatasetConfig
    from llmft.data.pipeline import load_dataset
    from llmft.data.tokenize.samples import SampleMaker

    def prepare() -> int:
        config = DatasetConfig(path=str(path))
        maker = SampleMaker(config, "data", tokenizer, max_seq_len=MAX_SEQ_LEN, vocab_size=len(tokenizer))
        return int(load_dataset(maker, cores).lengths().sum())

    return prepare


def with_trl(path: Path, tokenizer: Any, cores: int) -> Callable[[], int]:
    import datasets
    import pyarrow.compute
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    settings = {"max_length": MAX_SEQ_LEN, "assistant_only_loss": True, "dataset_num_proc": cores}
    arguments = SFTConfig(str(path.parent), use_cpu=True, bf16=False, **settings)
    # What the trainer does to a dataset, without the model that building one takes.
    trainer = types.SimpleNamespace(_tokenizer=tokenizer, chat_template=None, completion_only_loss=False)

    def prepare() -> int:
        rows = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "trl"))
        prepared = SFTTrainer._prepare_dataset(trainer, rows, tokenizer, arguments, False, None, "train")
        return pyarrow.compute.sum(pyarrow.compute.list_value_length(prepared.data["input_ids"])).as_py()

    return prepare


def memory_with_children() -> int:
    """Pages that they share count once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total


def measure(contender: Callable[..., Callable[[], int]], path: Path, tokenizer: Any, cores: int) -> list[str]:
    prepare, before = contender(path, tokenizer, cores), memory_with_children()
    peak = [before]

    def watch() -> None:
        while True:
            time.sleep(1)
            peak[0] = max(peak[0], memory_with_children())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    tokens = prepare()
    seconds = time.perf_counter() - started
    return [f"{tokens:,}", f"{seconds:.1f}", f"{(max(peak[0], memory_with_children()) - before) / 2**20:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--without-trl", action="store_true")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    tokenizer.chat_template = TEMPLATE
    runs = {"llmft": with_llmft, "llmft again": with_llmft} | ({} if arguments.without_trl else {"TRL": with_trl})
    print("| Contender | Tokens | Seconds | Added MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LLMFT_CACHE"], path = folder, Path(folder, "chats.jsonl")
        write_chats(path, arguments.chats, tokenizer)
        for name, contender in runs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cells = process.submit(measure, contender, path, tokenizer, arguments.cores).result()
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
