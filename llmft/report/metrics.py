"""Which metrics the page charts, and how their numbers are written."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Metric:
    key: str
    """In `metrics.jsonl`."""
    title: str
    unit: str = ""
    factor: float = 1
    """From the recorded value to `unit`."""
    from_zero: bool = False
    """Otherwise the axis fits the values, and turns logarithmic if a spike would flatten them."""

    @property
    def is_evaluation(self) -> bool:
        return self.key.rpartition("/")[2].startswith("eval_")


LOSS = Metric("loss", "Training loss")
EVAL_LOSS = Metric("eval_loss", "Evaluation loss")
SPEED = Metric("tokens_per_second", "Speed", "tokens/s", from_zero=True)
MEMORY = Metric("peak_memory_bytes", "Peak memory", "GiB", 2**-30, from_zero=True)
SECTIONS = {
    "Evaluation": (
        EVAL_LOSS,
        Metric("eval_perplexity", "Perplexity"),
        Metric("eval_token_accuracy", "Token accuracy", "%", 100),
    ),
    "Preferences and classes": (
        Metric("reward_accuracy", "Reward accuracy", "%", 100),
        Metric("eval_reward_accuracy", "Reward accuracy in evaluation", "%", 100),
        Metric("reward_margin", "Reward margin"),
        Metric("eval_reward_margin", "Reward margin in evaluation"),
        Metric("logp_chosen", "Log-probability of chosen answers"),
        Metric("logp_rejected", "Log-probability of rejected answers"),
        Metric("accuracy", "Accuracy", "%", 100),
        Metric("eval_accuracy", "Accuracy in evaluation", "%", 100),
        Metric("eval_f1", "F1 in evaluation"),
    ),
    "Rewards": (
        Metric("reward", "Reward"),
        Metric("eval_reward", "Reward in evaluation"),
        Metric("reward_std", "Spread of rewards", from_zero=True),
        Metric("completion_length", "Length of answers", "tokens", from_zero=True),
        Metric("clipped_completions", "Answers cut off", "%", 100, from_zero=True),
    ),
    "Optimisation": (
        Metric("lr", "Learning rate", from_zero=True),
        Metric("grad_norm", "Gradient norm"),
        Metric("objective", "Objective"),
        Metric("aux_loss", "Balancing loss"),
    ),
    "Hardware": (SPEED, MEMORY),
}
RECORDED = (LOSS.key, "tokens", "world_size", *(metric.key for section in SECTIONS.values() for metric in section))

_SUFFIXES = ("", "k", "M", "B", "T")


def labelled_sections(keys: Iterable[str]) -> dict[str, list[Metric]]:
    """One for each set or task, from keys such as `gsm8k/eval_final_number`."""
    known = {metric.key: metric for section in SECTIONS.values() for metric in section}
    sections: dict[str, list[Metric]] = {}
    for key in dict.fromkeys(keys):
        label, _, name = key.rpartition("/")
        if label and name != "eval_target_tokens":
            own = known.get(name) or Metric(key, name.removeprefix("eval_").replace("_", " ").capitalize())
            sections.setdefault(f"Evaluation on {label}", []).append(replace(own, key=key))
    return sections


def written(value: float, digits: int = 4) -> str:
    """Such as 0.6931, 66.8k or 2e-5."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "-∞"
    value = float(f"{value:.{digits}g}") + 0
    if value and not 1e-3 <= abs(value) < 1e15:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):.{digits}g}e{int(exponent)}"
    thousands = int(math.log10(abs(value))) // 3 if abs(value) >= 1e3 else 0
    return f"{value / 1000**thousands:.{max(digits, 3)}g}{_SUFFIXES[thousands]}"
