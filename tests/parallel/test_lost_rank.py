"""Wherever a rank dies, the others see that they have lost contact. Where it hangs, they wait for `dist_timeout`."""

import contextlib
import os
import socket
import threading
import traceback

import composer
import psutil
import pytest

import llmft
from llmft.parallel import ranks
from llmft.runtime import RunError
from llmft.runtime.lifetime import is_lost_contact
from tests.support import faults
from tests.support.jobs import job_config, token_rows, train, write_rows
from tests.support.ranks import run_ranks


class Died(BaseException):
    pass


class Dies(faults.Faults):
    def _reach(self, place):
        if place != self._place:
            return
        for connection in psutil.Process().net_connections("tcp"):
            if connection.status == psutil.CONN_ESTABLISHED:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as copy:
                    copy.shutdown(socket.SHUT_RDWR)
        raise Died


class DyingRecipe(llmft.Recipe):
    def build_callbacks(self):
        return [Dies([self.config.variables["place"]], faults.once_a_step)]


def _misread_error(config):
    try:
        DyingRecipe(llmft.load_config(config)).run()
    except Died:
        return None
    except Exception as error:
        return None if is_lost_contact(error) else traceback.format_exc()
    return "the run has finished"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("strategy", "place"),
    [
        ("FULL_SHARD", "before_forward"),
        ("FULL_SHARD", "first block"),
        ("FULL_SHARD", "last block backward"),
        ("FULL_SHARD", "after_backward"),
        ("NO_SHARD", "last block backward"),
    ],
)
def test_the_survivors_error_is_the_lost_connection(strategy, place, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {
        "device_train_microbatch_size": 1,
        "fsdp_config": {"sharding_strategy": strategy},
        "variables": {"place": place},
    }

    assert run_ranks(2, _misread_error, config) == [None, None]


class HangingRecipe(llmft.Recipe):
    def build_callbacks(self):
        place = self.config.variables["place"]

        class Hang(composer.Callback):
            def run_event(self, event, state, logger):
                if event.value == place and ranks.rank() == 1:
                    threading.Event().wait()

        return [Hang()]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "place", ["before_dataloader", "before_train_batch", "after_backward", "batch_end", "eval_start"]
)
def test_a_rank_that_hangs_is_given_up_after_the_timeout(place, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"dist_timeout": 8, "variables": {"place": place}}
    config["eval_loader"] = {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", token_rows(seed=1))}}

    with pytest.raises(RunError, match="dist_timeout: rank 0 has waited 8 s for another rank"):
        train(config, ranks=2, recipe=HangingRecipe)
