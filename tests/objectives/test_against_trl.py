"""Losses and gradients against TRL's own trainers, with one microbatch a step. `make test-trl` runs these."""

from unittest import mock

import pytest
import transformers

from tests.objectives import test_grpo
from tests.objectives.test_equalities import LR, config_for, rows_for, save_another
from tests.support import scorers
from tests.support.chats import reply, user
from tests.support.models import CHATML, save_with_tokenizer
from tests.support.reference import load_plain, relative_distance
from tests.support.resuming import ProbedRecordingRecipe, train_until

pytestmark = pytest.mark.slow
SAME_METRICS = {
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "reward_margin": "rewards/margins",
    "kl": "kl",
}


def trls_steps(objective, rows, source, first_weights, folder):
    """Each step's log and gradients."""
    trl, datasets = map(pytest.importorskip, ["trl", "datasets"])
    from trl.experimental import cpo, gkd

    name, own = objective["name"], {key: value for key, value in objective.items() if key != "name"}
    model, gradients = load_plain(source), []
    if name == "reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
        model.score.weight.data = first_weights["model.score.weight"]

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, **options):
            gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

    def as_trls(row):
        row = {"completion" if key == "response" else key: value for key, value in row.items()}
        row |= {key: [(user if key == "prompt" else reply)(value)] for key, value in row.items() if type(value) is str}
        return {"messages": row["prompt"] + row["completion"]} if name == "distill" else row

    usual = {"output_dir": folder, "max_steps": 3, "per_device_train_batch_size": len(rows), "logging_steps": 1}
    usual |= {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    usual |= {"bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, pad_token="<s>")
    given = {"model": model, "processing_class": tokenizer, "callbacks": [Record()]}
    given["train_dataset"] = datasets.Dataset.from_list(list(map(as_trls, rows)))
    if name == "dpo":
        own["loss_type"] = [own.pop("loss")]
        if weight := own.pop("sft_weight", 0):
            own |= {"loss_type": [*own["loss_type"], "sft"], "loss_weights": [1, weight]}
        trainer = trl.DPOTrainer(ref_model=load_plain(source), args=trl.DPOConfig(**usual, **own), **given)
    elif name == "kto":
        # Its baseline depends on the rows' order.
        with mock.patch.object(datasets.Dataset, "shuffle", lambda self, *unused, **options: self):
            trainer = trl.KTOTrainer(ref_model=load_plain(source), args=trl.KTOConfig(**usual, **own), **given)
    elif name == "simpo":
        # It would put one before the template's text.
        tokenizer.bos_token = None
        trainer = cpo.CPOTrainer(args=cpo.CPOConfig(**usual, loss_type="simpo", cpo_alpha=0, beta=2.0), **given)
    elif name == "reward":
        trainer = trl.RewardTrainer(args=trl.RewardConfig(**usual, center_rewards_coefficient=own["center"]), **given)
    else:
        teacher = load_plain(own.pop("teacher"))
        trainer = gkd.GKDTrainer(teacher_model=teacher, args=gkd.GKDConfig(**usual, **own, lmbda=0), **given)
    trainer.train()
    return trainer.state.log_history[:3], gradients


@pytest.mark.parametrize(
    "objective",
    [
        *({"name": "dpo", "loss": loss} for loss in ("hinge", "ipo", "sigmoid_norm", "apo_zero")),
        {"name": "dpo", "loss": "sigmoid", "sft_weight": 0.5},
        {"name": "dpo", "loss": "robust", "label_smoothing": 0.2},
        {"name": "kto", "undesirable_weight": 0.2},
        {"name": "simpo"},
        {"name": "reward", "center": 0.1},
        *({"name": "distill", "beta": beta, "temperature": 1.0} for beta in (0.0, 0.3, 1.0)),
    ],
    ids=lambda objective: "-".join(map(str, objective.values())),
)
def test_an_objective_equals_trls(objective, tmp_path):
    # TRL would train the newline after a turn's end too.
    source = save_with_tokenizer("llama", tmp_path / "model", CHATML.replace("<|im_end|>\n", "</s>"))
    objective = objective | ({"teacher": save_another(tmp_path / "teacher")} if objective["name"] == "distill" else {})
    rows = [{"margin": 0.0} | row if objective["name"] == "reward" else row for row in rows_for(objective["name"], 7)]
    config = config_for(tmp_path, source, objective, rows) | {"max_duration": "3ba", "eval_loader": None}
    job = train_until(None, config, ranks=3, recipe=ProbedRecordingRecipe)

    logs, gradients = trls_steps(objective, rows, source, job.probe.first, tmp_path / "trl")
    for record, log, ours, theirs in zip(job.steps, logs, job.gradients, gradients, strict=True):
        names = {"loss": "loss"} | {own: other for own, other in SAME_METRICS.items() if other in log}
        assert [record[name] for name in names] == pytest.approx(
            [log[name] for name in names.values()], rel=1e-5, abs=1e-4
        )
        assert relative_distance(ours, theirs) < 1e-4


@pytest.mark.parametrize("beta", [0.0, 0.4])
@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo"])
def test_grpo_equals_trls_on_the_same_answers(loss, beta, tmp_path):
    trl, datasets = map(pytest.importorskip, ["trl", "datasets"])
    rows, scales = test_grpo.ROWS[:7], loss != "dr_grpo"
    settings = {"loss": loss, "beta": beta, "temperature": 0.8, "scale_rewards": scales, **test_grpo.TWO_REWARDS}
    config = test_grpo.grpo_config(tmp_path, rows=rows, **settings) | {"max_duration": "3ba"}
    job = train_until(None, config, "device_train_microbatch_tokens=60", ranks=3, recipe=test_grpo.Answering)
    model, gradients, steps = load_plain(tmp_path / "model"), [], iter(job.probe.groups)

    class OnOurAnswers(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *unused, **options):
            groups = {tuple(group[0][0][: -group[0][1]]): iter(group) for group in next(steps)}
            return [ids[-count:] for ids, count in (next(groups[tuple(each)]) for each in prompt_ids)], None, None

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, **options):
            gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

    arguments = {"output_dir": tmp_path / "trl", "max_steps": 3, "logging_steps": 1, "max_grad_norm": 0, "bf16": False}
    arguments |= {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "gradient_checkpointing": False}
    arguments |= {"report_to": "none", "save_strategy": "no", "per_device_train_batch_size": 7 * test_grpo.SAMPLES}
    arguments |= {"num_generations": test_grpo.SAMPLES, "max_completion_length": test_grpo.NEW_TOKENS, "beta": beta}
    arguments |= {"loss_type": loss, "temperature": 0.8, "scale_rewards": scales, "reward_weights": [2, -0.5]}
    trainer = OnOurAnswers(
        model,
        [scorers.even_share, scorers.short],
        trl.GRPOConfig(**arguments),
        datasets.Dataset.from_list([row | {"prompt": [user(row["prompt"])]} for row in rows]),
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path / "model", pad_token="<s>"),
        callbacks=[Record()],
    )
    trainer.train()

    names = {"reward_short": "rewards/short/mean"} | {
        name: name for name in ["loss", "reward", "reward_std", *["kl"] * (beta > 0)]
    }
    for ours, theirs in zip(job.steps, trainer.state.log_history, strict=False):
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names.values()], abs=1e-4)
    assert all(relative_distance(*pair) < 1e-4 for pair in zip(job.gradients, gradients, strict=True))
