"""What a work needs of a card, and what the card can do."""

import time

import torch
import transformers

from benchmarking.work import Work
from llmft.memory.shapes import Shapes
from llmft.sharding.blocks import find_blocks


def flops_a_token(work: Work, steps: int) -> float:
    """Those that no trainer can do without: no padding, no recomputing, and the head on targets alone."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(work.architecture())
    shapes, rows = Shapes.of(model, list(find_blocks(model))), work.rows(steps)
    lengths = [len(row["labels"]) for row in rows]
    targets = sum(label != -100 for row in rows for label in row["labels"])
    products = shapes.block_count * shapes.block_products + shapes.vocabulary * shapes.width * targets / sum(lengths)
    attention = 6 * shapes.block_count * shapes.width * sum(length**2 for length in lengths) / sum(lengths)
    # A frozen weight needs no gradient of its own.
    return (4 if work.trains_adapter else 6) * products + attention


def card_flops() -> float:
    """The best rate of a large matrix product."""
    on_gpu = torch.cuda.is_available()
    size, repeats = (8192, 10) if on_gpu else (512, 2)
    matrix = torch.randn(size, size, device="cuda" if on_gpu else "cpu", dtype=torch.bfloat16 if on_gpu else None)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(repeats):
            product = matrix @ matrix.T
        # Reading a value waits for the GPU.
        product[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return repeats * 2 * size**3 / min(seconds)
