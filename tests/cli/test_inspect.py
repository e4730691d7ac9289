"""`llmft inspect` refuses the settings that training would refuse on any hardware."""

import pytest

from llmft import ConfigError
from tests.support.jobs import job_config, train
from tests.support.shards import command


@pytest.mark.parametrize(
    "override",
    [
        "optimizer.momentun=0.9",
        "scheduler={name: cosine_with_warmup, t_warmup: 100ba}",
        "algorithms.gradient_clipping={clipping_type: adaptive, clipping_threshold: 1}",
        "callbacks={no.such.Callback: {}}",
        "loggers={tensorbord: {}}",
        "samples.prompts=[hello]",
        "model.peft_config={peft_type: LORA, target_modules: [v_porj]}",
        "fsdp_config.wrap=[NoSuchBlock]",
    ],
)
def test_with_the_same_words(override, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))
    with pytest.raises(ConfigError) as refusal:
        train(config, override)

    status, _, errors = command("inspect", config, override)

    assert (status, errors) == (2, f"error: {refusal.value}\n")
