"""Runs Triton kernels on a CPU, in Triton's interpreter."""

import pytest

from tests.support.ranks import run_ranks


def interpreted(monkeypatch, function, *arguments):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # A new process: Triton reads its setting when it is first imported.
    [result] = run_ranks(1, _call, function, arguments, gpu=True)
    return result


def _call(function, arguments):
    _mend_the_interpreter()
    return function(*arguments)


def _mend_the_interpreter():
    """It turns a loop's bound into an int in a way that NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = mended
