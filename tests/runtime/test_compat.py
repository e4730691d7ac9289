"""On any torch, a job is right or is refused by name. `make test-newest` runs this on the newest."""

import os
import re
import signal
import subprocess

import composer
import pytest
import torch

from llmft import ConfigError
from llmft.model.checks.building import Builders
from llmft.parallel import ranks
from llmft.runtime import compat
from tests.support.jobs import RecordingRecipe, assert_equals_plain_loop, job_config, train
from tests.support.models import needs_current
from tests.support.ranks import run_ranks
from tests.support.resuming import ProbedRecipe, assert_same_records, resumable_config, train_until


def test_one_rank_equals_the_plain_loop_and_resumes(saved_model, tmp_path):
    assert_equals_plain_loop(train(job_config(tmp_path, saved_model("llama"))), saved_model("llama"))

    config = resumable_config(tmp_path, saved_model("llama")) | {"max_duration": "4ba"}
    unbroken = train(config, f"save_folder={tmp_path / 'unbroken'}")
    train_until(2, config, f"save_folder={tmp_path / 'resumed'}")
    assert_same_records(train(config, f"save_folder={tmp_path / 'resumed'}").records, unbroken.records)


def _nothing():
    pass


class BuildsAKernel(composer.Callback):
    def fit_start(self, state, logger):
        import triton

        card = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        triton.compile(triton.compiler.ASTSource(triton.jit(_nothing), {}), card)


class WithAKernel(ProbedRecipe):
    def build_callbacks(self):
        return [*super().build_callbacks(), BuildsAKernel()]


def test_sigusr1_stops_a_run_that_has_built_its_first_kernel_while_training(saved_model, tmp_path):
    pytest.importorskip("triton")
    config, cold = job_config(tmp_path, saved_model("llama")), {"TRITON_CACHE_DIR": tmp_path / "triton"}

    assert train_until(1, config, recipe=WithAKernel, variables=cold).checkpoints == ["ba1"]


LAUNCHER = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1};
PyMODINIT_FUNC PyInit_launcher(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "number", %d);
    return module;
}
"""


def _numbers_of_launchers(cache):
    """As when threads take turns between loading one and reading it."""
    from triton.runtime.build import compile_module_from_src

    os.environ["TRITON_CACHE_DIR"] = str(cache)
    with Builders(torch.device("cpu")):
        launchers = [compile_module_from_src(LAUNCHER % number, "launcher") for number in (1, 2, 1)]
    return [launcher.number for launcher in launchers]


@needs_current
def test_kernels_that_are_built_side_by_side_keep_their_own_launchers(tmp_path):
    pytest.importorskip("triton")

    assert run_ranks(1, _numbers_of_launchers, tmp_path) == [[1, 2, 1]]


def _status_of_a_childs_hangup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ranks.start_rank(60)
    return subprocess.run(["sh", "-c", "kill -HUP $$"]).returncode


def test_under_nohup_a_ranks_children_still_ignore_a_hangup():
    assert run_ranks(1, _status_of_a_childs_hangup) == [0]


def test_sharding_is_right_on_a_known_torch_and_else_refused(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))

    if torch.__version__ < "2.12":
        assert_equals_plain_loop(train(config, ranks=2), saved_model("llama"))
    else:
        with pytest.raises(ConfigError, match=f"^torch {re.escape(torch.__version__)}: .*`llmft-install`"):
            train(config, ranks=2)


class WithARenamedField(RecordingRecipe):
    def build_optimizer(self, model):
        del model._get_fsdp_state()._comm_ctx.reduce_scatter_state
        return super().build_optimizer(model)


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="it is refused before")
def test_a_field_that_fsdp_no_longer_has_fails_before_the_first_step(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))

    with pytest.raises(ConfigError, match=r"its FSDP has no FSDPCommContext\.reduce_scatter_state"):
        train(config, "fsdp_config.sharding_strategy=FULL_SHARD", recipe=WithARenamedField)
    assert not (tmp_path / "run/run.json").exists()


def _specializes_floats():
    with compat.compiler_settings(64):
        within = torch._dynamo.config.specialize_float
    return within, torch._dynamo.config.specialize_float


def test_the_compilers_settings_are_put_back():
    assert run_ranks(1, _specializes_floats) == [(True, False)]
