import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from llmft import ConfigError, load_config
from llmft.config.dump import dump_config

MINIMAL = """\
model:
  pretrained_model_name_or_path: some/model
train_loader:
  dataset:
    path: train.jsonl
save_folder: runs/first
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=MINIMAL, encoding="utf-8"):
        (tmp_path / "train.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "train.yaml", overrides)

    return load


def test_three_keys_are_enough(load):
    config = load()

    assert (config.run_name, config.seed, config.global_train_batch_size, config.max_duration) == (
        "first",
        17,
        64,
        "1ep",
    )
    assert (config.optimizer.name, config.optimizer.lr, config.optimizer.weight_decay) == ("adamw", 2e-5, 0)
    assert (config.scheduler.name, config.scheduler.t_warmup) == ("cosine_with_warmup", "0.03dur")


def test_overrides_reach_keys_that_the_file_lacks_and_come_before_interpolation(load):
    config = load(
        "variables.rate=1e-4",
        "optimizer.lr=${variables.rate}",
        "eval_loader.dataset.path=a b=c.jsonl",
        "train_loader.dataset.columns={prompt: question, response: answer}",
        "fsdp_config.wrap=[A,B]",
        text=MINIMAL + "variables: {rate: 1}\nrun_name: at-${variables.rate}\neval_loader: null\n",
    )

    assert (config.optimizer.lr, config.run_name) == (1e-4, "at-0.0001")
    assert config.eval_loader.dataset.path == "a b=c.jsonl"
    assert config.train_loader.dataset.columns == {"prompt": "question", "response": "answer"}
    assert config.fsdp_config.wrap == ["A", "B"]


def test_naming_another_optimizer_or_scheduler_drops_the_defaults_arguments(load):
    config = load("optimizer.name=sgd", "optimizer.momentum=0.9", "scheduler.name=constant")

    assert (config.optimizer.arguments, config.scheduler.arguments) == ({"momentum": 0.9}, {})


def test_an_override_can_empty_a_section_or_unset_an_argument(load):
    text = MINIMAL + "algorithms: {gradient_clipping: {clipping_threshold: 1}}\noptimizer: {eps: 0.1}\n"
    config = load("algorithms={}", "optimizer.eps=null", "export=null", text=text)

    assert (config.algorithms, config.export) == ({}, None)
    assert "eps" not in config.optimizer.arguments


def test_null_removes_an_algorithm_and_a_blank_rate_is_the_default_one(load):
    text = MINIMAL + "algorithms: {gradient_clipping: {clipping_threshold: 1}}\noptimizer:\n  lr:\n"
    config = load("algorithms.gradient_clipping=null", text=text)

    assert (config.algorithms, config.optimizer.lr) == ({}, 2e-5)


@pytest.mark.parametrize("key", ["loggers.wandb", "loggers.wandb.project", "callbacks.lr_monitor"])
def test_null_never_adds_what_it_is_meant_to_remove(load, key):
    text = MINIMAL + "callbacks: {speed_monitor: {window_size: 3}}\n"
    config = load("callbacks.speed_monitor.window_size=null", text=text)

    assert config.callbacks == {"speed_monitor": {"window_size": None}}
    with pytest.raises(ConfigError, match=f"^{key}: there is none to remove"):
        load(f"{key}=null", text=text)


def test_a_key_inside_a_list_is_refused(load):
    with pytest.raises(ConfigError, match="set a list whole"):
        load("optimizer.betas=[0.9,0.99]", "optimizer.betas.second=0.95")


def test_a_home_folder_is_expanded(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = load("model.pretrained_model_name_or_path=~/model", "tokenizer.name=~/words")

    assert (config.model.pretrained_model_name_or_path, config.tokenizer.name) == ("/home/me/model", "/home/me/words")


def test_a_heading_with_nothing_under_it_means_the_defaults(load):
    assert load(text=MINIMAL + "fsdp_config:\nalgorithms:\noptimizer:\n") == load()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_config(load, encoding):
    assert load(text=MINIMAL.replace("\n", "\r\n"), encoding=encoding) == load()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_duraton=1ep", "max_duraton: unknown key; did you mean max_duration?"),
        ("train_loader.dataset.shufle=true", "did you mean train_loader.dataset.shuffle?"),
        ("train_loader.shuffle=true", "did you mean train_loader.dataset.shuffle?"),
        ("add_tokens=[a]", "did you mean tokenizer.add_tokens?"),
        ("tokenizer.end_tokens_too=[a]", "unknown key; the keys here are name, kwargs"),
        ("learning_rate=0.1", "did you mean optimizer.lr?"),
        ("fsdp_config.zzz=1", "the keys here are sharding_strategy, "),
        (
            "precision=bf16",
            'precision: "bf16" is not valid; use auto, fp32, amp_bf16, amp_fp16 or amp_fp8. Did you mean amp_bf16?',
        ),
        ("fsdp_config.sharding_strategy=full_shard", "Did you mean FULL_SHARD?"),
        ("packing=1", "packing: 1 is not valid; use auto, true or false."),
        ("global_train_batch_size=0", "use a whole number above 0"),
        ("global_train_batch_size=true", "use a whole number above 0"),
        ("max_duration=3", "max_duration: 3 is not valid; use a duration such as 3ep"),
        ("max_duration=1.5ba", "use a duration such as 3ep"),
        ("run_name=007", "Put it in quotes"),
        ("train_loader.dataset.columns.promt=q", "Did you mean prompt?"),
        ("optimizer=1", "write optimizer: {name: adamw, ...}"),
        ("objective=dpo", 'write objective: {name: "dpo", ...}'),
        ("model=gpt2", 'model: "gpt2" is not valid; use a section of keys'),
        ("seed=${variables.none}", "seed: Interpolation key 'variables.none' not found"),
        ("seed", "override 1: write key=value"),
        ("[=1", "no such place in the config"),
        ("seed=!!int abc", "not valid YAML"),
        ("tokenizer.kwargs.use_auth_token=hf_abc", "would copy this secret into the exported tokenizer"),
        ("seed=[1", "seed: the override's value is not valid YAML"),
        ("save_interval=500", "use an interval such as 500ba, 1ep or 15min, or never"),
        ("save_interval=0min", "use an interval such as 500ba"),
        ("save_num_checkpoints_to_keep=0", "a whole number above 0, or -1 for all"),
        (
            "save_folder=gs://bucket/run",
            "save_folder: this kind of URL is not supported; name a local folder, or s3://",
        ),
        ("load_path=s3://", "load_path: this kind of URL is not supported"),
        ("load_weights_only=true", "load_weights_only: there is nothing to load"),
        ("train_loader.dataset.holdout=1.5", "a fraction below 1, or a count of rows"),
        ("eval_first=true", "eval_first: there is nothing to evaluate on"),
        ("train_loader.dataset.path=null", "train_loader.dataset.path: missing"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(load, override, message):
    with pytest.raises(ConfigError) as error:
        load(override)

    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL.replace("save_folder", "save_foldr"), "save_foldr: unknown key; did you mean save_folder?"),
        (MINIMAL.replace("save_folder: runs/first", ""), "save_folder: missing"),
        ("save_folder: x\n", "model.pretrained_model_name_or_path: missing"),
        (MINIMAL + "save_folder: again\n", "line 7: found duplicate key save_folder; keep one"),
        (MINIMAL.replace("    path", "\tpath"), "train.yaml line 5: "),
        ("", "holds no `key: value` lines"),
        (MINIMAL + "seed: !!int abc\n", "with no tags"),
        ("- a\n", "holds no `key: value` lines"),
    ],
)
def test_a_wrong_file_is_named_with_its_fix(load, text, message):
    with pytest.raises(ConfigError) as error:
        load(text=text)

    assert message in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["max_device_memory=24"], "max_device_memory: .*a size such as 24GiB"),
        (["max_device_memory=24G"], "max_device_memory: .*a size such as 24GiB"),
        (["fsdp_config.offload=nvme"], "fsdp_config.offload_path: offload=nvme needs one"),
        (["fsdp_config.offload_path=disk"], "fsdp_config.offload_path: only offload=nvme"),
        (["fsdp_config={activation_cpu_offload: true, activation_checkpointing: false}"], ".*there are none"),
        (["model.quantization=nf4"], "model.quantization: .*add 'model.peft_config="),
        (["export.merge_adapter=false"], "export.merge_adapter: there is no adapter"),
        (["model.peft_config={}"], "model.peft_config: it is empty"),
        (["model.peft_config={peft_type: IA3}"], "model.peft_config.peft_type: .*use LORA"),
        (["model.peft_config={r: 0}"], "model.peft_config.r: .*a whole number above 0"),
        (["model.peft_config={alpha: 8}"], "model.peft_config.alpha: .*Did you mean lora_alpha"),
        (["model.peft_config={lora_bias: true}"], "model.peft_config.lora_bias: llmft does not support"),
        (["model.peft_config={init_lora_weights: pissa}"], "model.peft_config.init_lora_weights: .*gaussian"),
        (["model={peft_config: {r: 8}, pretrained: false}", "export.merge_adapter=false"], ".*no file holds the base"),
    ],
)
def test_memory_settings_that_cannot_work_are_refused(load, overrides, message):
    with pytest.raises(ConfigError, match=f"^{message}"):
        load(*overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loggers=[wandb]", "loggers.wandb=null"], "loggers.wandb: no such place"),
        (["objective={name: grpo, rewards: [{a: 1}]}", "keep_best=true"], r"objective.rewards\[0\]: .*use text"),
    ],
)
def test_a_wrong_value_is_named_where_another_key_reads_it_first(load, overrides, message):
    with pytest.raises(ConfigError, match=f"^{message}"):
        load("train_loader.dataset.holdout=2", *overrides)


def test_a_dumped_config_loads_to_the_same_config(load):
    config = load("optimizer.name=sgd", "eval_loader.dataset.path=e.jsonl", r"run_name=costs \${5}")

    assert config.run_name == "costs ${5}"
    assert load(text=OmegaConf.to_yaml(dump_config(config))) == config


def test_a_dumped_config_holds_no_secret(load, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "from-the-environment")
    config = load(
        "variables={login: hf_abcdefghij, header: 'Bearer ${oc.env:MY_SERVICE_TOKEN}', url: 'https://me:hunter2@host/x'}",
        "tokenizer.kwargs={token: '${variables.login}', pad_token: <pad>}",
        "callbacks={my.Callback: {api_key: abc, wandb_token: hunter2hunter2hunter2}}",
    )

    text = OmegaConf.to_yaml(dump_config(config))

    assert not [secret for secret in ("hf_abcdefghij", "from-the-environment", "hunter2", "abc\n") if secret in text]
    assert "pad_token: <pad>" in text


def test_loading_a_config_imports_no_torch():
    code = "import sys, llmft.cli, llmft.config.components, llmft.config.dump; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def doubling(first, double):
    lines = [f"  v0: {first}", *(f"  v{number + 1}: {double(number)}" for number in range(40))]
    return "variables:\n" + "\n".join(lines) + "\n"


@pytest.mark.sweep(quick="&a")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('variables: {a: {x: "${variables.b}"}, b: {x: "${variables.a}"}}', "variables.a.*32 levels deep, or holds"),
        ('variables: {a: "${variables.b}", b: "${variables.a}"}', "variables.a: "),
        ("variables: &a {x: *a}", "32 levels deep, or holds itself"),
        ("variables: {a: " + "[" * 2000 + "]" * 2000 + "}", "train.yaml: it is nested more than 32 levels"),
        (doubling("abcdefgh", lambda at: f'"${{variables.v{at}}}${{variables.v{at}}}"'), "variables.v.*1,000,000 char"),
        (doubling('""', lambda at: f'"${{.v{at}}}${{oc.select:variables.v{at}}}"'), "more than 10,000 values"),
        (doubling("[1]", lambda at: f'["${{variables.v{at}}}", "${{variables.v{at}}}"]'), "more than 10,000 values"),
        (doubling("&v0 [1]", lambda at: f"&v{at + 1} [*v{at}, *v{at}]"), "train.yaml: .*more than 10,000 values"),
        ("run_name: " + "x" * 10**6, "more than 10,000 values or 1,000,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_a_config_past_its_limits_gets_one_message(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text=MINIMAL + text)


@pytest.mark.sweep
def test_an_override_has_the_same_limits(load):
    with pytest.raises(ConfigError, match=r"variables\.a: it is nested more than 32"):
        load("variables.a=" + "[" * 2000 + "]" * 2000)
    with pytest.raises(ConfigError, match="it is nested more than 32"):
        load("variables" + ".a" * 2000 + "=1")


def test_references_may_be_relative_nested_or_to_a_section(load):
    text = """
variables: {size: big, big: {lr: 0.1, eps: "${.lr}"}, chosen: "${variables.${variables.size}}"}
optimizer: ${variables.chosen}
seed: ${oc.select:variables.none,5}
run_name: at-${optimizer.eps}
"""
    config = load(text=MINIMAL + text)

    assert (config.optimizer.lr, config.optimizer.eps, config.seed, config.run_name) == (0.1, 0.1, 5, "at-0.1")


@pytest.mark.parametrize("prompt", ["It costs ${price}", "It costs ${5 or so"])
def test_a_dollar_and_a_brace_in_a_prompt_are_told_how_to_be_plain(load, prompt):
    with pytest.raises(ConfigError, match=r"samples\.prompts.*write \\\$\{ for a plain"):
        load(text=f"{MINIMAL}samples:\n  prompts:\n    - {prompt}\n")
