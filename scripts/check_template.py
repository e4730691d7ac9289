"""Checks llmft on chat templates: its targets on generated chats, and that a fitted model writes them and stops."""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

ROOT = str(Path(__file__).parents[1])


def check(template: str, chats: int, steps: int) -> bool:
    from tests.support.chats import assert_holds_the_definition, encoder, random_chat
    from tests.support.reproducing import as_accepted, reproduce
    from tests.support.templates import STYLES, tokenizer_for

    for style in STYLES[:2]:
        rng, tokenizer = random.Random(0), tokenizer_for(template, style)
        encode = encoder(tokenizer)
        rows = [as_accepted(random_chat(rng, template, rng.choice([1, 2, 3, 12])), encode) for _ in range(chats)]
        stops = {
            stop
            for row in rows
            if isinstance(row, dict)
            for stop in assert_holds_the_definition(tokenizer, encode, row)
        }
        accepted = sum(isinstance(row, dict) for row in rows)
        print(f"  In {style}: it takes {accepted} of {chats} chats, whose targets hold and end in {sorted(stops)}")
    with tempfile.TemporaryDirectory() as folder:
        outcomes = reproduce(template, Path(folder), steps) if steps else {}
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            print(f"  {name}: refused, as {outcome}")
        for text, is_right in [] if isinstance(outcome, str) else outcome:
            print(f"  {name}: {'right' if is_right else 'WRONG'}: {text!r}")
    return all(is_right for outcome in outcomes.values() if not isinstance(outcome, str) for _, is_right in outcome)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, nargs="+", help=".jinja files")
    parser.add_argument("--chats", type=int, default=100, help="how many to generate (default: 100)")
    parser.add_argument("--steps", type=int, default=150, help="of the tiny model's training (default: 150)")
    arguments = parser.parse_args()
    # The check shares the tests' reference, and its ranks find that through the environment.
    sys.path.insert(0, ROOT)
    os.environ["PYTHONPATH"] = ROOT

    failed = []
    for path in arguments.templates:
        print(path, flush=True)
        failed += [] if check(path.read_text(encoding="utf-8-sig"), arguments.chats, arguments.steps) else [path.name]
    sys.exit(f"Wrong: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
