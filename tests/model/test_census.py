"""A spread of the census, which `scripts/census.py` runs in full."""

import pytest
import torch

from llmft.sharding.plan import COVERED_FAMILIES
from tests.support.census import REFUSED, RIGHT, examine

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.__version__ < "2.8", reason="it is of the current stack")]
SPREAD = {
    "hf_causal_lm": "deepseek_v3 gemma3 gemma4_text granitemoehybrid longcat_flash mamba2 moshi phimoe whisper",
    "hf_seq2seq_lm": "led marian mbart t5gemma umt5",
    "hf_masked_lm": "albert deberta-v2 mobilebert modernbert squeezebert",
}


@pytest.mark.slow(ci="deepseek_v3")
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, names in SPREAD.items() for name in names.split()])
def test_an_architecture_is_right_from_end_to_end(kind, name, tmp_path):
    result = examine(name, kind, tmp_path)

    assert result["verdict"] == RIGHT, result
    assert name in COVERED_FAMILIES


def test_a_model_whose_tokens_see_later_ones_is_refused(tmp_path):
    assert examine("xlnet", "hf_causal_lm", tmp_path)["verdict"] == REFUSED
