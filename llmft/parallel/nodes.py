"""The roll call of a job on several nodes: names a node that never arrives, or whose config or software differs."""

import contextlib
import datetime
import functools
import hashlib
import importlib.metadata
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from llmft.config import Config
from llmft.config.dump import by_label, dump_config, flattened
from llmft.parallel import ranks
from llmft.parallel.interfaces import address_towards, use_for_gloo
from llmft.runtime import ConfigError, RunError, explained, listed

_LIBRARIES = ("torch", "transformers", "tokenizers", "mosaicml", "mosaicml-streaming", "peft", "numpy")
# A node may keep its files where it likes. The data is compared later, by its content.
_OWN_KEYS = ("variables", "fsdp_config.offload_path", "max_device_memory")
_OWN_LOADER_KEYS = ("path", "local", "cache_limit", "num_workers")
_DATA_SECTIONS = ("train_loader", "eval_loader", "eval_tasks")
_ERRORS = {"ConfigError": ConfigError, "RunError": RunError}
_SECONDS_TO_READ = 10

Description = dict[str, Any]


def roll_call(config: Config) -> None:
    """Every rank must call this, before the process group starts, which would only time out and name no one."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size <= int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) or dist.is_initialized():
        return
    rank, seconds = int(os.environ["RANK"]), config.dist_timeout
    store = _open_store(rank, seconds)
    route = address_towards(os.environ["MASTER_ADDR"])
    if route is not None:
        store.set("address", route)
    store.set(f"rank{rank}", json.dumps(describe_node(config), default=str))
    if rank == 0:
        keys = [f"rank{other}" for other in range(world_size)]
        _wait(lambda: store.check(keys), seconds)
        arrived = {other: json.loads(store.get(key)) for other, key in enumerate(keys) if store.check([key])}
        error = _absence(arrived, world_size, seconds) or _difference(list(arrived.values()))
        store.set("verdict", json.dumps(error and [type(error).__name__, str(error)]))
        if error:
            # The store ends with this process.
            _wait(lambda: store.add("told", 0) >= len(arrived) - 1, _SECONDS_TO_READ)
            raise error
    elif verdict := _verdict(store, seconds + _SECONDS_TO_READ):
        with contextlib.suppress(RuntimeError):
            store.add("told", 1)
        raise _ERRORS[verdict[0]](verdict[1])
    # To the first node its own name may stand for a loopback address, so it goes by the way to another.
    if route is None and store.check(["address"]):
        route = address_towards(store.get("address").decode())
    use_for_gloo(route)


def require_the_same_inputs(fingerprints: Mapping[str, Any], architecture: Any) -> None:
    """Every rank must call this. Each node reads its own copy of the files."""
    settings = {key: value for key, value in architecture.to_dict().items() if not key.startswith("_")}
    own = {key: value for key, value in fingerprints.items() if key.endswith(".dataset") or key == "tokenizer"}
    everyones = ranks.gather(own | {"model": json.dumps(settings, default=str)})
    for key in everyones[0]:
        if others := [rank for rank, theirs in enumerate(everyones) if theirs[key] != everyones[0][key]]:
            what = {"model": "another config.json", "tokenizer": "another tokenizer"}.get(key, "other examples")
            more = ", and have preprocessing_fn give the same row each time" * key.endswith(".dataset")
            raise ConfigError(f"{key}: rank {others[0]} has {what} than rank 0; give all nodes the same files{more}.")


def describe_node(config: Config) -> Description:
    """Holds no secret: it crosses the network in the clear."""
    software: Description = {"Python": "{}.{}".format(*sys.version_info), "llmft's source": _source_digest()}
    software |= {library: _version(library) for library in _LIBRARIES}
    software["the device"] = "a GPU" if torch.cuda.device_count() else "the CPU"
    return {
        "node": int(os.environ.get("NODE_RANK", 0)),
        "host": socket.gethostname(),
        "ranks": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "software": software,
        "config": {
            key: value
            for key, value in flattened(by_label(dump_config(config, keeps_settings=True)))
            if not _is_own(key)
        },
    }


def _open_store(rank: int, seconds: int) -> Any:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # torchrun keeps the server itself.
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves and not _wait(lambda: _listens(address, port), seconds):
        raise RunError(
            f"{_name(0)} has not answered at {address} port {port} within {seconds} s; "
            "check that it has started and that the port is open, or raise dist_timeout."
        )
    failure = f"MASTER_PORT: the nodes cannot meet at {address} port {port}"
    with explained(failure, "use another port", RuntimeError, RunError):
        store = _store_at(address, port, serves, datetime.timedelta(seconds=seconds))
    return dist.PrefixStore(f"llmft{store.add(f'llmft-calls{rank}', 1)}", store)


@functools.cache
def _store_at(address: str, port: int, serves: bool, timeout: datetime.timedelta) -> Any:
    """Kept open: the process group shares this server, which must not close under a rank that is ahead."""
    return dist.TCPStore(address, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True)


def _verdict(store: Any, seconds: int) -> list[str] | None:
    """The kind and the text of the error that rank 0 has found, if any."""
    with contextlib.suppress(RuntimeError):
        if _wait(lambda: store.check(["verdict"]), seconds):
            return json.loads(store.get("verdict"))
    raise RunError(f"{_name(0)} has stopped answering; see its output.")


def _absence(arrived: Mapping[int, Description], world_size: int, seconds: int) -> RunError | None:
    if not (absent := [rank for rank in range(world_size) if rank not in arrived]):
        return None
    count = len(_names()) or -(-world_size // arrived[0]["ranks"])
    nodes = sorted(set(range(count)) - {description["node"] for description in arrived.values()})
    missing = f"rank{'s' * (len(absent) > 1)} {listed(absent, 'and')}"
    who = f"{listed(map(_name, nodes), 'and')}, with {missing}," if nodes else missing
    return RunError(
        f"{who} did not arrive within {seconds} s; check that each node has started, has its own NODE_RANK and "
        f"reaches {os.environ['MASTER_ADDR']} port {os.environ['MASTER_PORT']}, or raise dist_timeout."
    )


def _difference(descriptions: list[Description]) -> ConfigError | None:
    first = descriptions[0]
    fixes = {"software": "give all nodes the same installation", "config": "give all nodes the same file and overrides"}
    for other in descriptions[1:]:
        them, us = (_name(description["node"], description["host"]) for description in (other, first))
        for part, fix in fixes.items():
            ours, theirs = first[part], other[part]
            if keys := [key for key in ours | theirs if _shown(ours.get(key)) != _shown(theirs.get(key))]:
                changes = (f"{key} ({_shown(theirs.get(key))}, not {_shown(ours.get(key))})" for key in keys)
                return ConfigError(f"{them} differs from {us} in {listed(changes, 'and', 4)}; {fix}.")
        if other["ranks"] != first["ranks"] and first["config"]["fsdp_config.sharding_strategy"] == "HYBRID_SHARD":
            return ConfigError(
                f"fsdp_config.sharding_strategy: HYBRID_SHARD needs as many ranks on every node, but {them} has "
                f"{other['ranks']} and {us} has {first['ranks']}; set -n, or use FULL_SHARD."
            )
    return None


def _names() -> list[str]:
    """The nodes in order, where the launcher has said."""
    return [name for name in os.environ.get("LLMFT_NODES", "").split(",") if name]


def _name(node: int, host: str | None = None) -> str:
    host = dict(enumerate(_names())).get(node, host)
    return f"node {node} ({host})" if host else f"node {node}"


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False).strip('"')


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls, since Python handles no signal while the store waits."""
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds


def _listens(address: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=5):
        return True
    return False


def _is_own(key: str) -> bool:
    section, last = key.partition(".")[0], key.rpartition(".")[2]
    return key in _OWN_KEYS or section in _OWN_KEYS or (section.startswith(_DATA_SECTIONS) and last in _OWN_LOADER_KEYS)


def _version(library: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(library)
    return None


def _source_digest() -> str:
    """Two checkouts may differ under one version number."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
