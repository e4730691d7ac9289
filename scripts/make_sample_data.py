"""Generates the sample data: made-up cafe orders, each to be rewritten as a one-line ticket."""

import itertools
import json
import random
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "llmft" / "starter" / "data"
ROWS = {"train.jsonl": 96, "eval.jsonl": 16}

COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5}
SIZES = {"small": "S", "medium": "M", "large": "L"}
DRINKS = ["latte", "mocha", "tea", "espresso", "lemonade", "cappuccino"]
PLACES = {"to go": "OUT", "to take away": "OUT", "for here": "IN", "to drink in": "IN"}
PHRASES = ["{} {}, please.", "Could I get {} {}?", "I'd like {} {}.", "We'll have {} {}."]


def order(count: str, size: str, drink: str, place: str, phrase: str) -> dict[str, str]:
    request = phrase.format(f"{count} {size} {drink}{'s' if COUNTS[count] > 1 else ''}", place)
    return {
        "prompt": request[0].upper() + request[1:],
        "response": f"TICKET {COUNTS[count]} x {drink} | {SIZES[size]} | {PLACES[place]}",
    }


def main() -> None:
    choices = list(itertools.product(COUNTS, SIZES, DRINKS, PLACES, PHRASES))
    orders = iter(random.Random(0).sample(choices, sum(ROWS.values())))
    for name, count in ROWS.items():
        (FOLDER / name).write_text("".join(json.dumps(order(*next(orders))) + "\n" for _ in range(count)))


if __name__ == "__main__":
    main()
