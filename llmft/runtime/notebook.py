"""A progress bar for a notebook, in plain HTML, so that it needs no widgets."""

import html
import sys
import time
from typing import Any

_SECONDS_BETWEEN_UPDATES = 0.2


def is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class NotebookBar:
    def __init__(self) -> None:
        self._shown: Any = None
        self._last_update = -float("inf")

    def show(self, step: int, total: int, text: str) -> None:
        if step < total and time.monotonic() - self._last_update < _SECONDS_BETWEEN_UPDATES:
            return
        self._last_update = time.monotonic()
        forms = {
            "text/plain": text,
            "text/html": f'<progress value="{step}" max="{total}"></progress> {html.escape(text)}',
        }
        if self._shown is None:
            self._shown = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._shown.update(forms, raw=True)
