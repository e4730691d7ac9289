"""Answers a whole file of rows, for `llmft generate`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmft.batches.request import seed_of
from llmft.config import DatasetConfig
from llmft.data.pipeline import records_of
from llmft.data.questions import read_questions
from llmft.data.shape.answers import Columns, Parser, Record
from llmft.data.shape.prompts import Asked, Prompts
from llmft.data.shape.rows import ChatRow, Row
from llmft.inference.exported import ExportedModel
from llmft.runtime import ConfigError, RunError, explained

# So many are on the disk before the next are begun.
_ROWS_AT_ONCE = 8192
_WRITTEN = ("answer", "tool_calls", "reasoning_content")
# The advice of a row's errors is for a YAML.
_REWORDED = {
    r"--input\.path": "--input",
    r"columns: \{prompt: KEY\}": "--prompt-key KEY",
    r"columns\.prompt": "--prompt-key",
    r"check the keys' names, .* dataset\.ignore_columns": "move it into the prompt, or rename it",
    r", or [^,;]* (the dataset's section|dataset\.\w+(: text or tokens)?)(?=\.$)": "",
}


@dataclass(frozen=True)
class _WithSystem(Prompts):
    """Only a row's shape tells whether it has a system message of its own."""

    system: str = ""

    def split(self, record: Record, columns: Columns, parse: Parser) -> Asked:
        def with_system(fields: Record, columns: Columns) -> Row:
            row: Any = parse(fields, columns)
            messages = (row if isinstance(row, ChatRow) else row.as_chat()).messages
            has_own = any(message["role"] == "system" for message in messages)
            return row if has_own else parse({**fields, "system": self.system}, columns)

        return super().split(record, columns, with_system if self.system else parse)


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
    dataset = DatasetConfig(path=rows, columns={"prompt": prompt_key} if prompt_key else {})
    maker = model.maker(dataset, "--input", _WithSystem(system=system))
    try:
        records = list(records_of(maker))
        questions, summary = read_questions(maker, records)
    except ConfigError as error:
        words = str(error)
        for pattern, own in _REWORDED.items():
            words = re.sub(pattern, own, words)
        raise ConfigError(words) from None
    generator, cut_off = model.generator(summary.stop_token_ids), 0
    with explained(f"--out: cannot write {out}", "name another file", OSError, RunError), out.open("xb") as file:
        for part in (questions[start : start + _ROWS_AT_ONCE] for start in range(0, len(questions), _ROWS_AT_ONCE)):
            requests = [question.request(max_new_tokens, seed_of(seed, question.row)) for question in part]
            for question, answer in zip(part, generator.answer(requests, temperature), strict=True):
                line = _beside(records[question.row][1], question.written(answer))
                file.write(f"{json.dumps(line, ensure_ascii=False, default=str)}\n".encode(errors="backslashreplace"))
                cut_off += answer[-1] not in generator.stop_tokens
            file.flush()
    remark = f"; {cut_off:,} were cut off, by --max-new-tokens or the model's length" if cut_off else ""
    return f"Wrote {len(questions):,} answers to {out}{remark}."


def _beside(own: Record, written: Record) -> dict[str, Any]:
    """The row may come from an earlier call, with a key that has been set aside already."""
    names = {key: key for key in own}
    for key in (key for key in _WRITTEN if key in own):
        while names[key] in own:
            names[key] = f"original_{names[key]}"
    return {names[key]: value for key, value in own.items()} | dict(written)
