"""NF4's codes come out of a gather as they went in."""

import pytest
import torch

import llmft
from llmft.kernels.nf4 import levels
from llmft.model.lora.nf4 import NF4Linear
from llmft.parallel import ranks
from tests.model.lora.test_lora import with_lora
from tests.support.jobs import job_config, train
from tests.support.models import tiny_model
from tests.support.resuming import assert_bit_equal

LAYER = "model.layers.1.mlp.up_proj"
PATTERNS = torch.arange(-(2**15), 2**15, dtype=torch.int16)
# The last code of each block is the largest level, which sets the block's scale.
CODES = torch.cat([PATTERNS.view(-1, 8), torch.full([2**13, 8], -1, dtype=torch.int16)], 1).view(torch.uint8)


class NotesCodes(llmft.Recipe):
    """`probe` has each rank's codes as the layer's products got them, and the types that FSDP copied together."""

    def build_fsdp_plan(self, model):
        self.seen, self.copied, copy = [], set(), torch._foreach_copy_
        layer = next(part for part in model.model.get_submodule(LAYER).modules() if isinstance(part, NF4Linear))
        layer.register_forward_pre_hook(lambda *_: self.seen.append(layer.codes.data.view(torch.uint8).cpu().clone()))

        def tracing(targets, sources, **options):
            self.copied |= {(part.dtype, part.nbytes) for part in sources}
            return copy(targets, sources, **options)

        torch._foreach_copy_ = tracing
        return super().build_fsdp_plan(model)

    def run(self):
        super().run()
        self.probe = ranks.gather(self.seen), self.copied


@pytest.mark.sweep(ci="amp_bf16-False")
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_every_16_bit_pattern_survives_a_gather_on_two_ranks(precision, gpu, tmp_path):
    model = tiny_model("llama", hidden_size=64, intermediate_size=len(CODES))
    nibbles = torch.stack([CODES // 16, CODES % 16], -1).flatten(1)
    model.get_submodule(LAYER).weight.data = levels(torch.device("cpu"))[nibbles.long()].float() / 16
    model.save_pretrained(tmp_path / "model")
    config = with_lora(job_config(tmp_path, tmp_path / "model"), "nf4") | {"max_duration": "2ba", "export": None}

    seen, copied = train(config, f"precision={precision}", "compile=false", ranks=2, recipe=NotesCodes, gpu=gpu).probe

    for codes in [each for of_a_rank in seen for each in of_a_rank]:
        assert_bit_equal(codes, CODES)
    assert min(map(len, seen)) > 2
    # On a GPU, that copy takes 16-bit floats through fp32, and makes all NaNs one.
    assert [dtype for dtype, size in copied if size == CODES.nbytes // 2 and dtype.itemsize == 2] == []
