"""Configs in llm-foundry's words."""

import pytest
import torch
import yaml

from llmft import ConfigError, load_config
from tests.support.jobs import batches_of, job_config, token_rows, train, write_rows
from tests.support.reference import load_plain, plain_steps

THEIRS = """
variables: {global_seed: 3}
max_seq_len: 64
run_name:
seed: ${variables.global_seed}
model:
  name: hf_causal_lm
  pretrained_model_name_or_path: model
  pretrained: true
  init_device: mixed
  use_flash_attention_2: true
  use_auth_token: true
train_loader: &loader
  name: finetuning
  dataset:
    hf_name: json
    hf_kwargs: {data_dir: data}
    split: train
    max_seq_len: ${max_seq_len}
    shuffle: false
    shuffle_seed: ${variables.global_seed}
    packing_ratio: auto
    decoder_only_format: true
    target_prompts: none
  drop_last: false
  num_workers: 8
  pin_memory: false
  timeout: 0
eval_loader: *loader
optimizer: {name: decoupled_lionw, lr: 1.0e-3, betas: [0.9, 0.95], weight_decay: 0.01}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0ba, alpha_f: 0.1}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
max_duration: 1
eval_interval: 1
eval_subset_num_batches: -1
global_train_batch_size: 7
device_eval_batch_size: 8
device_train_microbatch_size: 2
precision: fp32
fsdp_config:
  sharding_strategy: FULL_SHARD
  mixed_precision: PURE
  activation_checkpointing: true
  activation_checkpointing_reentrant: false
  activation_cpu_offload: false
  limit_all_gathers: true
  cpu_offload: true
progress_bar: false
log_to_console: true
callbacks:
  speed_monitor: {window_size: 10}
  lr_monitor: {}
  memory_monitor: {}
  hf_checkpointer: {save_folder: elsewhere, save_interval: 1ep, precision: bfloat16}
save_folder: ./{run_name}/checkpoints
"""


class PlainLion(torch.optim.SGD):
    def step(self):
        rate = 1 - 0.9 * self.defaults.setdefault("steps", 0) / 3
        self.defaults["steps"] += 1
        for weight in self.param_groups[0]["params"]:
            average = self.state[weight].get("average", 0)
            weight.data = weight.data * (1 - 0.01 * rate) - 1e-3 * rate * (0.9 * average + 0.1 * weight.grad).sign()
            self.state[weight]["average"] = 0.95 * average + 0.05 * weight.grad


@pytest.mark.sweep
def test_their_config_trains_as_it_says_and_each_difference_is_told_once(saved_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/train.jsonl", token_rows())
    (tmp_path / "theirs.yaml").write_text(THEIRS)
    job = train("theirs.yaml", f"model.pretrained_model_name_or_path={saved_model('llama')}", ranks=2)

    model = load_plain(saved_model("llama"))
    expected = plain_steps(model, batches_of(token_rows()), PlainLion(model.parameters()), clip=1.0)
    assert [step["loss"] for step in job.steps] == pytest.approx([step["loss"] for step in expected], abs=1e-4)
    for words in ("model.init_device", "train_loader.pin_memory", "callbacks.memory_monitor", "trust_remote_code"):
        assert job.output.count(words) == 1
    assert "train_loader.dataset.target_responses is all here" in job.output
    assert '"bfloat16"' in (tmp_path / "llm/checkpoints/hf/config.json").read_text()
    assert load_config(tmp_path / "llm/checkpoints/config.yaml").fsdp_config.offload == "cpu"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("icl_tasks=tasks.yaml", "icl_tasks: llmft does not support in-context evaluation"),
        ("eval_subset_num_batches=5", "eval_subset_num_batches: llmft does not support"),
        ("model.name=mpt_causal_lm", "model.name: llmft does not support llm-foundry's own MPT"),
        ("train_loader.name=text_denoising", "train_loader.name: llmft does not support the loader text_denoising"),
        ("train_loader.dataset.target_prompts=all", "target_prompts: llmft does not support training on prompts"),
        ("eval_loader.dataset.max_seq_len=8", "eval_loader.dataset.max_seq_len: llmft does not support"),
        ("save_folder=runs/{rank}", "save_folder: llmft does not support {rank}"),
        ("model.init_devise=cpu", "model.init_devise: unknown key"),
    ],
)
def test_what_llmft_lacks_is_refused_by_name(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(yaml.safe_load(THEIRS), [override])


def test_without_a_folder_or_evaluation_it_says_what_it_does():
    config = load_config(
        yaml.safe_load(THEIRS), ["save_folder=null", "run_name=mine", "eval_loader=null", "eval_first=true"]
    )

    assert (config.save_folder, config.eval_first) == ("runs/mine", False)
    assert "eval_first" in config.notices[0]
    assert any("runs/mine" in notice for notice in config.notices)


@pytest.mark.parametrize(
    ("override", "dtype"),
    [("export.push_to_hub=me/mine", "bfloat16"), ("export.dtype=float16", "float16"), ("export=null", None)],
)
def test_their_exports_precision_holds_beside_our_other_keys_of_export(override, dtype):
    export = load_config(yaml.safe_load(THEIRS), [override]).export

    assert (export and export.dtype) == dtype


def test_their_keys_are_unknown_in_a_config_of_our_own(tmp_path):
    with pytest.raises(ConfigError, match="progress_bar: unknown key"):
        load_config(job_config(tmp_path, "model"), ["progress_bar=false"])
