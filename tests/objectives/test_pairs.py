"""The head's pass over a microbatch of pairs that spans several chunks."""

import numpy as np
import pytest
import torch

import llmft
from llmft.batches.microbatch import Layout
from llmft.batches.sample import Sample, trained_on
from llmft.kernels.cross_entropy import LogitTransform, cross_entropy_and_gradient
from llmft.model.forward.fast_paths import FastPaths
from llmft.objectives.simpo import SimPO
from llmft.objectives.totals import means_of
from tests.support.models import VOCAB_SIZE, tiny_model
from tests.support.reference import plain_loss, relative_distance


class FromItsTerms(SimPO):
    def terms(self, predictions):
        terms = super().terms(predictions)
        return terms | {"loss": -torch.nn.functional.logsigmoid(terms["reward_margin"] - self.margin)}


@pytest.mark.parametrize(("objective", "longest", "passes"), [(SimPO, 200, 1), (SimPO, 400, 2), (FromItsTerms, 200, 2)])
def test_logits_are_computed_once_where_each_pair_fits_a_chunk(objective, longest, passes):
    random, seen = np.random.RandomState(0), []
    lengths = [(longest, longest - 9), (70, 150), (120, 40), (150, 160)]
    pairs = [[trained_on(random.randint(3, VOCAB_SIZE, size), [slice(5, None)]) for size in own] for own in lengths]

    def kernel(raw, *rest):
        seen.append(len(raw))
        return cross_entropy_and_gradient(raw, *rest)

    ours, plain = llmft.CausalLM(tiny_model("llama")), tiny_model("llama")
    ours.train_for(objective())
    ours.use(FastPaths(layout=Layout.PACKED, logit_transform=LogitTransform(), loss_kernel=kernel), [])
    (loss := ours(batch := ours.collate([Sample.of_answers([[a], [b]]) for a, b in pairs]))["loss"]).backward()
    rows = [[{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in own] for own in pairs]
    gaps = torch.stack([plain_loss(plain, [worse])[0] - plain_loss(plain, [better])[0] for better, worse in rows])
    (expected := -torch.nn.functional.logsigmoid(2 * gaps - 0.5).mean()).backward()

    assert len(seen) > passes
    assert sum(seen) == passes * batch["num_targets"]
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    gradients = ({name: weight.grad for name, weight in each.named_parameters()} for each in (ours.model, plain))
    assert relative_distance(*gradients) < 1e-5


@pytest.mark.parametrize("name", ["step", "target_tokens"])
def test_a_term_with_a_name_that_every_record_has_is_refused_in_the_first_forward_pass(name):
    class Named(SimPO):
        def terms(self, predictions):
            terms = super().terms(predictions)
            return terms | {name: terms["loss"]}

    model = llmft.CausalLM(tiny_model("llama"))
    model.train_for(Named())

    with pytest.raises(llmft.ConfigError, match=f"logs a figure as {name}, which metrics.jsonl has"):
        model(model.collate([]))


def test_a_derived_figure_cannot_take_the_name_of_one_that_every_record_has():
    with pytest.raises(llmft.ConfigError, match=r"logs a figure as tokens, which metrics\.jsonl has"):
        means_of(torch.ones(4), ["loss", "margin"], lambda means: {"tokens": 1})
