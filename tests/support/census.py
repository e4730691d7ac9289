"""Takes one architecture through a whole job, and says whether it is right."""

import contextlib
import copy
import io
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

from llmft.runtime import ConfigError
from tests.support.jobs import LR, batches_of, job_config, token_rows
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_loss, plain_steps, relative_distance, unshifted_loss
from tests.support.resuming import ProbedRecordingRecipe, train_until
from tests.support.shrink import shrunk_models

KINDS = {
    "hf_causal_lm": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "hf_seq2seq_lm": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "hf_masked_lm": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
RIGHT, REFUSED, WRONG, CRASHED, NOT_SHRUNK = "right", "refused", "wrong", "crashed", "not shrunk"
_TOLERANCE = 1e-4


def rows_for(kind):
    """An encoder-decoder's targets have other lengths than their sources. A masked model's first token is a target."""
    rows, others = token_rows(), token_rows(seed=1)
    if kind == "hf_seq2seq_lm":
        return [row | {"labels": other["input_ids"][1:]} for row, other in zip(rows, others, strict=True)]
    if kind == "hf_masked_lm":
        return [
            row | {"labels": [-100 if at % 3 else id_ for at, id_ in enumerate(reversed(row["input_ids"]))]}
            for row in rows
        ]
    return rows


def examine(model_type, kind, folder):
    """Two steps on two ranks, a stop, the third on one rank, the export, and loading that again."""
    config = job_config(folder, folder / "model", rows_for(kind))
    config["model"]["name"] = kind
    try:
        if not run_ranks(1, _save_reference, model_type, kind, folder)[0]:
            return {"verdict": NOT_SHRUNK}
    except Exception:
        return {"verdict": NOT_SHRUNK}
    try:
        first = train_until(2, config, ranks=2, recipe=ProbedRecordingRecipe)
        second = train_until(None, config, recipe=ProbedRecordingRecipe)
        torch.save([second.steps, first.gradients + second.gradients], folder / "ours.pt")
        [errors] = run_ranks(1, _errors, kind, folder)
    except ConfigError as error:
        return {"verdict": REFUSED, "reason": str(error).replace(str(folder), "")}
    except Exception as error:
        return {"verdict": CRASHED, "reason": f"{type(error).__name__}: {str(error)[-4000:]}"}
    result = {"layout": first.fast_paths.layout.value, "fused_loss": first.fast_paths.fused_loss}
    if wrong := {name: error for name, error in errors.items() if not error < _TOLERANCE}:
        return result | {"verdict": WRONG, "reason": str(wrong)}
    return result | {"verdict": RIGHT}


def _save_reference(model_type, kind, folder):
    """Only a model that plain transformers trains, and in which rounding does not grow, can be judged."""
    auto_class = KINDS[kind][0]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for model in shrunk_models(model_type, auto_class):
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
            model.save_pretrained(folder / "model")
            model = load_plain(folder / "model", auto_class).train()
            nudged = copy.deepcopy(model)
            for weight in nudged.parameters():
                weight.data *= 1 + 1e-7 * torch.randn_like(weight)
            steps, others = _plain_steps(model, kind, 3), _plain_steps(nudged, kind, 3)
            gaps = [relative_distance(a["gradients"], b["gradients"]) for a, b in zip(steps, others, strict=True)]
            if all(gap < _TOLERANCE / 3 for gap in gaps):
                torch.save({"steps": steps, "loss": _final_loss(model, kind)}, folder / "reference.pt")
                return True
    return False


def _loss_of(kind):
    return plain_loss if kind == "hf_causal_lm" else unshifted_loss


def _plain_steps(model, kind, count):
    optimizer = torch.optim.SGD(model.parameters(), LR)
    return plain_steps(model, batches_of(rows_for(kind))[:count], optimizer, loss_of=_loss_of(kind))


@torch.no_grad()
def _final_loss(model, kind):
    return _loss_of(kind)(model.train(), rows_for(kind)[:4])[0].item()


def _errors(kind, folder):
    transformers.logging.disable_progress_bar()
    reference, (steps, gradients) = (torch.load(folder / name) for name in ("reference.pt", "ours.pt"))
    exported, pairs = (
        load_plain(folder / "run/hf", KINDS[kind][0]),
        list(zip(steps, gradients, reference["steps"], strict=True)),
    )
    return {
        "loss": max(abs(step["loss"] / plain["loss"] - 1) for step, _, plain in pairs),
        "gradients": max(
            relative_distance(ours, {name: plain["gradients"][name] for name in ours}) for _, ours, plain in pairs
        ),
        "gradient norm": max(abs(step["grad_norm"] / plain["grad_norm"] - 1) for step, _, plain in pairs),
        "export": abs(_final_loss(exported, kind) / reference["loss"] - 1),
    }
