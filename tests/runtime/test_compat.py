"""On any torch, a job is right or is refused by name. `make test-newest` runs this on the newest."""

import re

import pytest
import torch

from llmft import ConfigError
from llmft.runtime import compat
from tests.support.jobs import RecordingRecipe, assert_equals_plain_loop, job_config, train
from tests.support.ranks import run_ranks
from tests.support.resuming import assert_same_records, resumable_config, train_until


def test_one_rank_equals_the_plain_loop_and_resumes(saved_model, tmp_path):
    assert_equals_plain_loop(train(job_config(tmp_path, saved_model("llama"))), saved_model("llama"))

    config = resumable_config(tmp_path, saved_model("llama")) | {"max_duration": "4ba"}
    unbroken = train(config, f"save_folder={tmp_path / 'unbroken'}")
    train_until(2, config, f"save_folder={tmp_path / 'resumed'}")
    assert_same_records(train(config, f"save_folder={tmp_path / 'resumed'}").records, unbroken.records)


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
