"""Carries the compiler's results to the next job, on any node.

torch's own cache is a folder on each node, because jobs that share one over a network break each other's files. Ours is
a file for each GPU of a node, replaced whole, that fills that folder.
"""

import contextlib
import gzip
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from llmft.model.checks.probe import Probe
from llmft.parallel import ranks
from llmft.runtime.cache import cache_folder, has_expired
from llmft.runtime.scratch import scratch_folder


@contextlib.contextmanager
def compile_cache(probe: Probe) -> Iterator[None]:
    """Every rank must call this. A file that is damaged or for other code only costs time: torch checks each entry."""
    path = cache_folder("compiled") / f"{_name(probe)}.gz"
    with contextlib.suppress(Exception):
        # It holds code, and the folder may be shared.
        if path.stat().st_uid == os.getuid():
            torch.compiler.load_cache_artifacts(gzip.decompress(path.read_bytes()))
    yield
    if ranks.gather(path.name).index(path.name) == ranks.rank() and (saved := torch.compiler.save_cache_artifacts()):
        with contextlib.suppress(OSError):
            _replace(path, saved[0])


def _name(probe: Probe) -> str:
    model, device = probe.model, probe.device
    # The compiler's own keys hold the device's index.
    card = (torch.cuda.get_device_name(device), device.index) if device.type == "cuda" else device.type
    weights = [(name, weight.shape, weight.requires_grad) for name, weight in model.named_parameters()]
    precision = probe.paths.compute_dtype, probe.paths.fp8
    facts = os.getuid(), torch.__version__, card, type(model.model).__name__, precision, weights
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _replace(path: Path, content: bytes) -> None:
    draft = scratch_folder(path.parent) / path.name
    draft.write_bytes(gzip.compress(content, compresslevel=1))
    draft.chmod(0o600)
    draft.replace(path)
    for other in path.parent.glob("*.gz"):
        if has_expired(other):
            other.unlink()
