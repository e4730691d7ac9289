"""Shrinks every architecture that transformers lists, trains it with llmft, and compares it with a plain loop."""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# The ranks, too, import the tests' reference.
sys.path.insert(0, str(ROOT))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

import transformers  # noqa: E402

from tests.support import census  # noqa: E402

RESULTS, PAGE = ROOT / "llmft/sharding/census.json", ROOT / "docs/support.md"
_FIRST_WRITTEN_LINE = "## The count\n"
_KIND_NAMES = {"hf_causal_lm": "Causal", "hf_seq2seq_lm": "Encoder-decoder", "hf_masked_lm": "Masked"}
_VERDICTS = (census.RIGHT, census.REFUSED, census.WRONG, census.CRASHED, census.NOT_SHRUNK)

Results = dict[str, dict[str, dict[str, Any]]]


def outcome(result: dict[str, Any]) -> str:
    if result["verdict"] == census.RIGHT:
        return f"Right: {result['layout']}, {'fused' if result['fused_loss'] else 'plain'} loss"
    return str(result["verdict"]).capitalize()


def tables(results: Results) -> str:
    lines = [_FIRST_WRITTEN_LINE, f"With transformers {transformers.__version__}:\n"]
    lines += [f"| Kind | {' | '.join(map(str.capitalize, _VERDICTS))} |", "|---" * (len(_VERDICTS) + 1) + "|"]
    for kind, models in results.items():
        counts = Counter(result["verdict"] for result in models.values())
        lines.append(f"| {_KIND_NAMES[kind]} | {' | '.join(str(counts[verdict]) for verdict in _VERDICTS)} |")
    for kind, models in results.items():
        groups = defaultdict(list)
        for name, result in sorted(models.items(), key=lambda item: (_VERDICTS.index(item[1]["verdict"]), item[0])):
            groups[outcome(result)].append(name)
        lines += [f"\n## {_KIND_NAMES[kind]}\n", "| Outcome | Model types |", "|---|---|"]
        lines += [f"| {words} | {', '.join(names)} |" for words, names in groups.items()]
    return "\n".join(lines) + "\n"


def write(results: Results) -> None:
    right = {
        kind: sorted(name for name in models if models[name]["verdict"] == census.RIGHT)
        for kind, models in results.items()
    }
    RESULTS.write_text(json.dumps(right, indent=1) + "\n")
    PAGE.write_text(PAGE.read_text().partition(_FIRST_WRITTEN_LINE)[0] + tables(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these kinds or model types, even if they are known")
    parser.add_argument("--json", type=Path, required=True, help="keeps the results, so that a second call goes on")
    parser.add_argument("--jobs", type=int, default=max(1, (os.cpu_count() or 1) // 2))
    arguments = parser.parse_args()
    known = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    results: Results = {kind: known.get(kind, {}) for kind in census.KINDS}
    everything = [(name, kind) for kind, (_, names) in census.KINDS.items() for name in names]
    wanted = [
        (name, kind)
        for name, kind in everything
        if ({name, kind} & set(arguments.only) if arguments.only else name not in results[kind])
    ]

    def examine(case: tuple[str, str]) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return census.examine(*case, Path(folder))

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(arguments.jobs) as jobs:
        os.environ["LLMFT_CACHE"] = cache
        for (name, kind), result in zip(wanted, jobs.map(examine, wanted), strict=True):
            print(f"{kind} {name}: {outcome(result)}", flush=True)
            results[kind][name] = result
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if all(name in results[kind] for name, kind in everything):
        write(results)


if __name__ == "__main__":
    main()
