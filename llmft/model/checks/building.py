"""Has Triton build kernels side by side. Each takes a second or two, most of that outside Python."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from llmft.runtime import compat


class Builders(ThreadPoolExecutor):
    """What a trial raises is dropped: the check that follows runs the kernel again."""

    def __init__(self, device: torch.device):
        super().__init__()
        compat.keep_tritons_launchers_apart()
        self._device, self._started = device, list[Future[None]]()

    def start(self, trials: Iterable[Callable[[], object]]) -> None:
        self._started += [self.submit(self._run, trial) for trial in trials]

    def wait(self) -> None:
        wait(self._started)

    def _run(self, trial: Callable[[], object]) -> None:
        # Backward passes would else queue for the device's one thread.
        with torch.cuda.device(self._device), torch.autograd.set_multithreading_enabled(False):
            trial()
