"""Splits nested state into JSON and named tensors, and joins it again. No pickle is involved."""

import base64
import datetime
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch
from composer import Time
from torch.distributed.tensor import DTensor

from llmft.runtime import ConfigError

Tensors = dict[str, torch.Tensor]
Reference = dict[str, Any]

# Tag: the type, its value as simpler ones, and the way back. A subclass stands before its base.
_TAGGED: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "$tuple": (tuple, list, tuple),
    "$set": (set, list, set),
    "$deque": (deque, lambda items: [list(items), items.maxlen], lambda parts: deque(*parts)),
    "$counter": (Counter, dict, Counter),
    "$ordered": (OrderedDict, dict, OrderedDict),
    "$bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "$path": (PosixPath, str, PosixPath),
    "$seconds": (datetime.timedelta, datetime.timedelta.total_seconds, lambda time: datetime.timedelta(seconds=time)),
    "$datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "$time": (Time, lambda time: [time.value, time.unit.value], lambda parts: Time(*parts)),
    "$array": (np.ndarray, lambda array: [array.tolist(), array.dtype.str], lambda parts: np.array(*parts)),
    "$dict": (Mapping, lambda values: [list(pair) for pair in values.items()], dict),
}


def split(value: Any, path: str, tensors: Tensors) -> Any:
    """`value` as JSON values. Its tensors are added to `tensors`, under names that start with `path`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value
        return {"$tensor": path, "sharded": isinstance(value, DTensor), "on_cpu": value.is_cpu}
    if isinstance(value, list):
        return [split(item, f"{path}.{index}", tensors) for index, item in enumerate(value)]
    if type(value) is dict and all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: split(item, f"{path}.{key}", tensors) for key, item in value.items()}
    for tag, (kind, simplify, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {tag: split(simplify(value), path, tensors)}
    raise ConfigError(
        f"{path}: a checkpoint cannot hold the type {type(value).__name__}, because loading one runs no code; "
        "have state_dict return tensors, numbers and text, in lists and dicts."
    )


def join(tree: Any, tensor_for: Callable[[Reference], Any] = dict) -> Any:
    """The reverse of `split`. `tensor_for` gets each tensor's name as `$tensor`, with `sharded` and `on_cpu`."""
    if isinstance(tree, list):
        return [join(item, tensor_for) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "$tensor" in tree:
        return tensor_for(tree)
    if (tag := next(iter(tree), None)) in _TAGGED:
        return _TAGGED[tag][2](join(tree[tag], tensor_for))
    return {key: join(item, tensor_for) for key, item in tree.items()}
