"""Generates the sample data: made-up cafe orders, each to be rewritten as a one-line ticket, or to be classified."""

import itertools
import json
import random
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "llmft" / "starter"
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


def rows_of(choice: tuple[str, ...], number: int) -> dict[str, dict]:
    """By folder. A bad ticket has the wrong size."""
    count, size, drink, place, phrase = choice
    good, bad = order(*choice), order(count, sorted(SIZES.keys() - {size})[number % 2], drink, place, phrase)
    return {
        "data": good,
        "pairs": {"prompt": good["prompt"], "chosen": good["response"], "rejected": bad["response"]},
        "verdicts": good | {"response": (good if number % 4 < 2 else bad)["response"], "label": number % 4 < 2},
        "classes": {"text": good["prompt"], "label": drink},
    }


def main() -> None:
    choices = list(itertools.product(COUNTS, SIZES, DRINKS, PLACES, PHRASES))
    orders = iter(random.Random(0).sample(choices, sum(ROWS.values())))
    for name, count in ROWS.items():
        rows = [rows_of(next(orders), number) for number in range(count)]
        for folder in rows[0]:
            (FOLDER / folder).mkdir(exist_ok=True)
            (FOLDER / folder / name).write_text("".join(json.dumps(row[folder]) + "\n" for row in rows))


if __name__ == "__main__":
    main()
