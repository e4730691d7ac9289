"""Each objective meets each kind of layer, adapter and hardware in some job, which must equal the plainest one."""

import pytest

from llmft.memory.budget import Budget
from tests.model.lora.test_lora import with_lora
from tests.objectives.test_equalities import SMALL, config_for, save_another
from tests.objectives.test_grpo import ROWS, grpo_config
from tests.objectives.test_scoring import texts
from tests.support.jobs import train, write_rows
from tests.support.models import CHATML, needs_current, save_with_tokenizer
from tests.support.pairwise import pairwise_cases
from tests.support.reference import relative_distance
from tests.support.resuming import ProbedRecordingRecipe, assert_bit_equal, assert_same_records, train_until
from tests.support.saving import Imposing

pytestmark = [needs_current, pytest.mark.sweep(ci="grpo")]

FEATURES = {
    "objective": ["sft", "dpo", "kto", "simpo", "reward", "classify", "distill", "on_policy", "grpo"],
    "family": ["llama", "qwen3_5_moe_text", "gpt_oss", "gemma4_text"],
    "weights": ["all", "lora", "qlora"],
    "memory": ["ample", "savings", "offload"],
    "strategy": ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"],
    # Before and after the resume. `4/2` is four ranks, of which two share each row.
    "ranks": ["1to2/2", "2/2to3", "2to1", "2to4/2"],
}
WITH_A_SCORING_CLASS = {"qwen3_5_moe_text": "qwen3_next", "gemma4_text": "gemma3_text"}
PLAINEST = "packing=false", "fused_loss=false", "device_train_microbatch_size=1"
ANSWERED = [{"prompt": row["prompt"], "response": "hello hello"} for row in ROWS]


class WithAllSavings(Imposing, ProbedRecordingRecipe):
    savings = Budget(70, recomputed=2, offloaded=2, is_tiled=True, keeping_attention=1)


def config_of(folder, objective, family, weights):
    """A model that writes has a task too."""
    if objective in ("reward", "classify"):
        family = WITH_A_SCORING_CLASS.get(family, family)
    if objective == "grpo":
        # Whole batches, so that each step has an advantage.
        config = grpo_config(folder, family, ROWS[:14], beta=0.1)
    else:
        source, settings = save_with_tokenizer(family, folder / "model", CHATML), {"name": objective}
        if objective in ("distill", "on_policy"):
            settings = {"name": "distill", "teacher": save_another(folder / "teacher", family)}
            settings |= {"on_policy": 0.5, "max_new_tokens": 6} if objective == "on_policy" else {}
        rows = [texts("single"), texts("single", 9, 1)] if objective == "classify" else []
        config = config_for(folder, source, settings, *([ANSWERED, ANSWERED[:9]] if objective == "sft" else rows))
    if objective not in ("reward", "classify"):
        task = {"label": "say", "dataset": {"path": write_rows(folder / "task.jsonl", ANSWERED[:5])}}
        config["eval_tasks"] = [task | {"scorers": ["tests.support.scorers:even_share"], "max_new_tokens": 5}]
    config |= {"max_duration": "3ba", "eval_interval": "2ba"}
    return config if weights == "all" else with_lora(config, "nf4" if weights == "qlora" else None)


def without_ties(records):
    """While the model is its reference, rounding decides which answer is ahead."""
    return [
        record | ({"reward_accuracy": 0} if abs(record.get("reward_margin", 1)) < 1e-6 else {}) for record in records
    ]


@pytest.mark.parametrize("case", list(pairwise_cases(FEATURES)))
def test_the_features_together_give_the_plainest_jobs_result(case, tmp_path):
    config = config_of(tmp_path, case["objective"], case["family"], case["weights"])
    expected = train(config, *PLAINEST, f"save_folder={tmp_path / 'plainest'}")
    offload = "cpu" if case["memory"] == "offload" else "none"
    config["fsdp_config"] = {"sharding_strategy": case["strategy"], "offload": offload}
    recipe = WithAllSavings if case["memory"] == "savings" else ProbedRecordingRecipe

    def run(until, layout):
        ranks, _, context = layout.partition("/")
        placement = {"ranks": int(ranks), "ranks_per_node": 2 if ranks == "4" else None}
        return train_until(until, config, SMALL, f"parallelism.context={context or 1}", recipe=recipe, **placement)

    first, second = map(run, (1, None), case["ranks"].split("to"))

    assert_bit_equal(second.probe.first, first.probe.last)
    for gradients, plain in zip(first.gradients + second.gradients, expected.gradients, strict=True):
        assert relative_distance(gradients, plain) < 1e-4
    assert_same_records(without_ties(second.records), without_ties(expected.records), 1e-4, near_zero=1e-5)
