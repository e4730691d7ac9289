"""Maps a function over a stream of items in forked processes, in order and with few items in memory."""

import gc
import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from llmft.runtime import ConfigError, RunError
from llmft.runtime.lifetime import end_with_parent
from llmft.runtime.signals import STOP_SIGNALS

Item = TypeVar("Item")
Result = TypeVar("Result")

# One process reads the file, and cannot feed more than this.
_MOST_WORKERS = 16
_ITEMS_WITHOUT_WORKERS = 2


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_WORKERS)


def map_in_order(function: Callable[[Item], Result], items: Iterator[Item], workers: int | None) -> Iterator[Result]:
    """Only items and results are pickled. An error is that of the first item to have one."""
    workers = _usable_cores() if workers is None else workers
    yield from map(function, itertools.islice(items, _ITEMS_WITHOUT_WORKERS if workers > 1 else None))
    # Or the tokenizers library warns of the fork in every worker.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    pool = ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("fork"), _start, (function, os.getpid()))
    pending: deque[Future[Result]] = deque()
    try:
        try:
            for item in items:
                pending.append(pool.submit(_call, item))
                if len(pending) > 2 * workers:
                    if pending[0].exception():
                        break
                    yield pending.popleft().result()
        except ConfigError:
            for future in pending:
                future.result()
            raise
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise RunError("a tokenising process has died, perhaps for want of memory; lower num_workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any], parent: int) -> None:
    vars(multiprocessing.current_process())["task"] = function
    # Or each full collection walks over all that the parent has imported, and copies its pages.
    gc.freeze()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    # An orphan would hold the cache's lock.
    end_with_parent(parent)


def _call(item: Any) -> Any:
    return vars(multiprocessing.current_process())["task"](item)
