"""Scorers, as a user would write them."""

import os


def even_share(completion_ids, **columns):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def short(prompts, completions, completion_ids, kind, **columns):
    """It does not apply to some rows."""
    return [None if own == "free" else float(len(ids) < 5) for own, ids in zip(kind, completion_ids, strict=True)]


def unless_free(completion_ids, kind):
    """All answers to some rows get the same."""
    return [0.25 if own == "free" else sum(ids) % 3 for own, ids in zip(kind, completion_ids, strict=True)]


def starts_right(completions, response):
    return [float(ours.strip()[:1] == theirs) for ours, theirs in zip(completions, response, strict=True)]


def breaks(completion_ids, prompts, **columns):
    """In the way that a variable says, at one row."""
    scores, how = even_share(completion_ids), os.environ.get("BREAKS")
    if how and "say number 9" in prompts:
        at = prompts.index("say number 9")
        scores[at : at + 1] = {"count": [], "nan": [float("nan")], "text": ["1"]}.get(how) if how != "raise" else 1 / 0
    return scores
