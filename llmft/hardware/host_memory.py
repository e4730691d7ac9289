"""How much host memory this process may still take, inside a container or a Slurm job too, and giving some back."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of cgroups: its folder, the files of the limit and the use, and the use that is only cache.
_CGROUP_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))

_M_MMAP_THRESHOLD = -3


def available_host_memory(root: Path = Path("/")) -> int:
    """In bytes."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        # A limit on any group above ours binds too.
        for folder in (root / "sys/fs/cgroup" / mount / name for name in [own, *own.parents]):
            with contextlib.suppress(OSError, ValueError):
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                held = int((folder / use).read_text()) - sum(int(counts.get(name, 0)) for name in cache)
                yield int((folder / limit).read_text()) - held


def give_freed_memory_back() -> None:
    """Now and from now on. glibc would keep the room of tensors of up to 32 MiB, which adds up to whole models."""
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.malloc_trim(0)
