"""Records a GPU's work once, to replay it in one launch."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

Work = Callable[[], torch.Tensor]
# While it records, the allocator cannot give its spare memory back to make room.
_ROOM_TO_RECORD = 2**31


class Graphs:
    """Only the latest may be replayed, since all share their memory. Without a GPU, work just runs again."""

    def __init__(self, device: torch.device):
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._latest: Any = None

    def rehearse(self, work: Work) -> torch.Tensor:
        """Raises if it waits for the GPU. A recording would fail at that too, and leave CUDA in disorder."""
        with contextlib.ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
                torch.cuda.set_sync_debug_mode("error")
            return work()

    def capture(self, work: Work) -> Work:
        if self._stream is None:
            return work
        if torch.cuda.mem_get_info()[0] < _ROOM_TO_RECORD:
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which empties the allocator each time.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._latest and self._latest.pool(), capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        self._latest = graph

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay
