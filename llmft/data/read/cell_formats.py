"""A spreadsheet's cell as text, for the usual number formats. No well-kept library applies them."""

import calendar
import datetime
import decimal
import re
from typing import Any

from llmft.data.read.values import RowError

# Quoted text, an escaped character, a currency, padding or a colour.
_LITERAL = r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^-\]]*)[^\]]*\]|[_*].|\[(?:[a-z]{3,}\d*)\]'
_NUMBER_PART = re.compile(rf"{_LITERAL}|(?P<digits>[#0][#0,]*(?:\.[#0]*)?(?:E\+0+)?)|(?P<other>.)", re.IGNORECASE)
_TIME_PART = re.compile(rf"{_LITERAL}|(?P<field>am/pm|y+|m+|d+|h+|s+)|(?P<other>.)", re.IGNORECASE)
# These stand for whichever short form the reader's country uses.
_BY_COUNTRY = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DIGITS_KEPT = 15


def as_shown(cell: Any) -> str | RowError:
    value = cell.value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    try:
        if isinstance(value, int | float):
            return _number(decimal.Decimal(f"{value:.{_DIGITS_KEPT}g}"), cell.number_format)
        return _time(value, _BY_COUNTRY.get(cell.number_format, cell.number_format).partition(";")[0])
    except (ValueError, AttributeError, ArithmeticError):
        return RowError(
            f"cell {cell.coordinate} has the number format {cell.number_format}, which llmft cannot show; "
            "store it as text, or save the sheet as CSV."
        )


def _number(value: decimal.Decimal, form: str) -> str:
    if form.lower() in ("general", "@"):
        return f"{value:f}"
    sections = form.split(";")[:3]
    own = {-1: 1, 0: 2, 1: 0}[int(value.compare(0))]
    parts = list(_NUMBER_PART.finditer(sections[own if own < len(sections) else 0]))
    others = "".join(part["other"] or "" for part in parts)
    if re.search(r"[/\[.a-z]", others, re.IGNORECASE) or sum(bool(part["digits"]) for part in parts) > 1:
        raise ValueError(form)
    size = abs(value) * 100 ** others.count("%")
    text = "".join(_digits(size, part["digits"]) if part["digits"] else _literal(part) for part in parts)
    return "-" * (value < 0 and len(sections) == 1) + text.replace("?", "").strip()


def _digits(value: decimal.Decimal, form: str) -> str:
    plain, _, exponent_form = form.upper().partition("E+")
    whole_form, point, fraction_form = plain.partition(".")
    if whole_form.endswith(",") or (exponent_form and len(whole_form) > 1):
        raise ValueError(form)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        digits, _, exponent = f"{value:.{len(fraction_form)}{'e' if exponent_form else 'f'}}".partition("e")
    whole, _, fraction = digits.partition(".")
    whole = whole.lstrip("0").zfill(whole_form.count("0"))
    whole = re.sub(r"\B(?=(\d{3})+$)", ",", whole) if "," in whole_form else whole
    power = f"E{int(exponent) if value else 0:+0{len(exponent_form) + 1}}" if exponent_form else ""
    return whole + point + fraction.rstrip("0").ljust(fraction_form.count("0"), "0") + power


def _time(value: datetime.datetime | datetime.time, form: str) -> str:
    parts = list(_TIME_PART.finditer(form))
    fields = [part["field"].lower() for part in parts if part["field"]]
    if any(part["other"] in tuple("[0eb") for part in parts):
        raise ValueError(form)
    texts = iter(
        _field(value, field, is_minute=before[:1] == "h" or after[:1] == "s", has_noon="am/pm" in fields)
        for before, field, after in zip(["", *fields], fields, [*fields[1:], ""], strict=False)
    )
    return "".join(next(texts) if part["field"] else _literal(part) for part in parts)


def _field(value: Any, field: str, is_minute: bool, has_noon: bool) -> str:
    if field == "am/pm":
        return "AM" if value.hour < 12 else "PM"
    if field[0] == "y":
        return str(value.year)[0 if len(field) > 2 else -2 :]
    if len(field) > 2:
        name = calendar.month_name[value.month] if field[0] == "m" else calendar.day_name[value.weekday()]
        return name if len(field) == 4 else name[: 3 if len(field) == 3 else 1]
    number = getattr(value, {"d": "day", "h": "hour", "s": "second", "m": "minute" if is_minute else "month"}[field[0]])
    return str((number - 1) % 12 + 1 if field[0] == "h" and has_noon else number).zfill(len(field))


def _literal(part: re.Match[str]) -> str:
    return next(filter(None, part.group("quoted", "escaped", "currency", "other")), "")
