"""Fills the page's template. Jinja escapes every value, and the page's policy lets only our own script run."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from llmft.report import tables
from llmft.report.charts import build_chart
from llmft.report.metrics import EVAL_LOSS, LOSS, SECTIONS, labelled_sections
from llmft.report.run import Run

_ASSETS = Path(__file__).parent / "assets"


def render_page(runs: Sequence[Run]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"moment": _moment, "grouped": "{:,}".format}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = (_ASSETS / "page.js").read_text(encoding="utf-8")
    sections = {
        heading: [chart for metric in metrics if (chart := build_chart(metric.title, [metric], runs))]
        for heading, metrics in (labelled_sections(key for run in runs for key in run.series) | SECTIONS).items()
    }
    page = environment.get_template("page.html").render(
        runs=runs,
        tables=tables,
        loss=build_chart("Loss", [LOSS, EVAL_LOSS], runs),
        sections=sections,
        now=datetime.now(UTC).isoformat(),
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    # A path or a JSON string may hold half a surrogate pair.
    return page.encode(errors="backslashreplace")


def _moment(text: object) -> str:
    try:
        return datetime.fromisoformat(str(text)).strftime("%Y-%m-%d %H:%M %Z").strip()
    except ValueError:
        return str(text or "")
