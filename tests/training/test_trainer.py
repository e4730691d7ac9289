"""What our Trainer takes over from Composer's: the events, the losses, the clock and the optimizer's closure."""

import composer
import pytest
import torch
from composer.algorithms.sam.sam import SAMOptimizer

import llmft
from llmft.parallel import ranks
from llmft.runtime import RunError
from tests.support.jobs import LR, RecordingRecipe, batches_of, job_config, token_rows, train, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_loss, plain_steps


class InTwoParts(llmft.CausalLM):
    def loss(self, outputs, batch):
        return {"small": 0.25 * outputs["loss"], "large": 0.75 * outputs["loss"]}


class NotesState(RecordingRecipe):
    """`probe` has, for each step, each rank's losses and clock."""

    def build_callbacks(self):
        steps = self.probe = []

        class Note(composer.Callback):
            def batch_end(self, state, logger):
                steps.append(ranks.gather((state.total_loss_dict, state.timestamp.state_dict())))

        return [*super().build_callbacks(), Note()]


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [1, 3])
def test_every_rank_has_the_whole_steps_named_losses_and_one_clock(world_size, saved_model, tmp_path):
    settings = [f"model.name={__name__}.InTwoParts", "device_train_microbatch_tokens=48"]
    job = train(job_config(tmp_path, saved_model("llama")), *settings, ranks=world_size, recipe=NotesState)
    model = load_plain(saved_model("llama"))
    expected = plain_steps(model, batches_of(token_rows()), torch.optim.SGD(model.parameters(), LR))

    shares = {"loss/train/small": 0.25, "loss/train/large": 0.75, "loss/train/total": 1}
    for (first, *others), plain in zip(job.probe, expected, strict=True):
        assert first[0] == pytest.approx({name: share * plain["loss"] for name, share in shares.items()}, abs=1e-5)
        assert others == [first] * (world_size - 1)
    _, clock = job.probe[-1][0]
    assert (clock["sample"], clock["token"]) == (len(token_rows()), sum(len(row["input_ids"]) for row in token_rows()))


class WithBF16Part(llmft.CausalLM):
    def loss(self, outputs, batch):
        return {"total": outputs["loss"], "part": torch.ones((), dtype=torch.bfloat16)}


@pytest.mark.sweep
def test_a_named_loss_in_bf16_is_added_up_in_fp32(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"), token_rows(1) * 320)
    settings = [f"model.name={__name__}.WithBF16Part", "device_train_microbatch_size=1", "global_train_batch_size=320"]

    [[(losses, _)]] = train(config, *settings, recipe=NotesState).probe

    # Each microbatch's share is rounded to bf16 once.
    assert losses["loss/train/part"] == pytest.approx(1, rel=2**-8)


class WithSAM(NotesState):
    def build_optimizer(self, model):
        return SAMOptimizer(super().build_optimizer(model), rho=0.5)


def test_an_optimizer_that_goes_over_a_step_twice_logs_the_first_pass(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), "max_duration=1ba", "save_interval=never", recipe=WithSAM)
    expected = plain_loss(load_plain(saved_model("llama")), batches_of(token_rows())[0])[0].item()

    [[(losses, _)]] = job.probe
    assert len(job.gradients) == 2
    assert [job.steps[0]["loss"], losses["loss/train/total"]] == pytest.approx([expected] * 2, abs=1e-5)


class IgnoresItsClosure(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


def test_an_optimizer_that_never_runs_the_model_is_told_so(saved_model, tmp_path):
    with pytest.raises(RunError, match=r"IgnoresItsClosure\.step has not called its closure"):
        train(job_config(tmp_path, saved_model("llama")), f"optimizer={{name: {__name__}.IgnoresItsClosure, lr: 0.1}}")


class NotesEvents(composer.Callback):
    def __init__(self):
        self.events = []

    def run_event(self, event, state, logger):
        self.events.append(event.value)


class OnOurTrainer(llmft.Recipe):
    def build_callbacks(self):
        notes = NotesEvents()
        self.probe = notes.events
        return [notes]


def _events_of_composers_own(folder):
    notes, model = NotesEvents(), llmft.CausalLM(load_plain(folder))
    batch = {key: torch.arange(8).view(2, 4) for key in ("input_ids", "labels")}
    composer.Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), LR),
        train_dataloader=[batch] * 2,
        eval_dataloader=composer.Evaluator(label="eval", dataloader=[batch], device_eval_microbatch_size=2),
        eval_interval="1ep",
        max_duration="4ba",
        device_train_microbatch_size=1,
        callbacks=notes,
        progress_bar=False,
    ).fit()
    return notes.events


def test_callbacks_hear_the_events_of_composers_own_trainer_in_its_order(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"), token_rows(4))
    config |= {"global_train_batch_size": 2, "device_train_microbatch_size": 1, "max_duration": "2ep"}
    config |= {"eval_loader": {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", token_rows(1, seed=1))}}}

    job = train(config, "eval_interval=1ep", "eval_first=false", recipe=OnOurTrainer)

    [expected] = run_ranks(1, _events_of_composers_own, saved_model("llama"))
    assert job.probe == expected
