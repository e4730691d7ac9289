"""Answers a whole file of rows, for `llmft generate`."""

import json
from pathlib import Path
from typing import Any

from llmft.batches.request import seed_of
from llmft.config import DatasetConfig
from llmft.data.pipeline import records_of
from llmft.data.questions import read_questions
from llmft.inference.exported import ExportedModel
from llmft.runtime import ConfigError, RunError, explained

# So many are on the disk before the next are begun.
_ROWS_AT_ONCE = 8192


def answer_file(
    model: ExportedModel,
    rows: str,
    out: Path,
    prompt_key: str | None,
    system: str,
    max_new_tokens: int,
    temperature: float,
    seed: int,
) -> str:
    """Returns what to tell the user."""
    maker = model.maker(DatasetConfig(path=rows, columns={"prompt": prompt_key} if prompt_key else {}), "--input")
    try:
        records = list(records_of(maker))
        questions, summary = read_questions(maker, ((place, _with(system, record)) for place, record in records))
    except ConfigError as error:
        # The advice is a YAML's.
        words = str(error).replace("--input.path", "--input").replace("columns: {prompt: KEY}", "--prompt-key KEY")
        raise ConfigError(words.replace(", or set overlong: drop in the dataset's section", "")) from None
    generator, cut_off = model.generator(summary.stop_token_ids), 0
    with explained(f"--out: cannot write {out}", "name another file", OSError, RunError), out.open("xb") as file:
        for part in (questions[start : start + _ROWS_AT_ONCE] for start in range(0, len(questions), _ROWS_AT_ONCE)):
            requests = [question.request(max_new_tokens, seed_of(seed, question.row)) for question in part]
            for question, answer in zip(part, generator.answer(requests, temperature), strict=True):
                own, written = records[question.row][1], question.written(answer)
                line = {f"original_{key}" if key in written else key: value for key, value in own.items()} | written
                file.write(f"{json.dumps(line, ensure_ascii=False, default=str)}\n".encode(errors="backslashreplace"))
                cut_off += answer[-1] not in generator.stop_tokens
            file.flush()
    remark = f"; {cut_off:,} were cut off, by --max-new-tokens or the model's length" if cut_off else ""
    return f"Wrote {len(questions):,} answers to {out}{remark}."


def _with(system: str, record: Any) -> Any:
    if not system or not isinstance(record, dict) or record.get("system"):
        return record
    turns = (turn for value in record.values() if isinstance(value, list) for turn in value if isinstance(turn, dict))
    return (
        record if any(turn.get("role", turn.get("from")) == "system" for turn in turns) else record | {"system": system}
    )
