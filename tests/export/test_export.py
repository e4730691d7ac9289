"""`llmft export`, against what transformers itself saves."""

import json
import shutil
import threading
import time

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

import llmft
from tests.support.jobs import export, export_here, job_config, train
from tests.support.models import CHATML, save_with_tokenizer, tiny_config, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain
from tests.support.resuming import assert_bit_equal, train_until


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.sweep(quick="gpt2", ci="mixtral")
@pytest.mark.parametrize("family", ["gpt_neox", "mixtral", "qwen3_moe", "gpt2"])
def test_a_checkpoint_exports_with_the_hubs_names_and_without_its_source(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "model")
    hub_names = stored_tensors(tmp_path / "model").keys()
    job = train_until(2, job_config(tmp_path, tmp_path / "model"), ranks=2)
    shutil.rmtree(tmp_path / "model")

    assert export(job.folder, "--out", tmp_path / "out", "--max-shard-size", 3e-5) == 0

    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    assert stored_tensors(tmp_path / "out").keys() == hub_names
    weights = {f"model.{name}": weight for name, weight in load_plain(tmp_path / "out").named_parameters()}
    assert_bit_equal(weights, job.probe.last)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    model = save_with_tokenizer("llama", folder / "model", CHATML)
    return train(job_config(folder, model, [{"prompt": "say", "response": "hello"}]), "export.dtype=bf16").folder


def test_the_last_checkpoint_exports_as_the_run_did(finished, tmp_path):
    folder_before = tmp_path.stat().st_ino

    assert export(finished / "checkpoints/ba1", "--out", tmp_path) == 0

    def contents(folder):
        return {
            path.name: json.loads(path.read_text()) if path.suffix == ".json" else path.read_bytes()
            for path in folder.iterdir()
        }

    assert contents(tmp_path) == contents(finished / "hf")
    assert tmp_path.stat().st_ino == folder_before


def test_the_dtype_can_be_chosen(finished, tmp_path):
    assert export(finished, "--out", tmp_path / "out", "--dtype", "fp32") == 0

    assert {tensor.dtype for tensor in stored_tensors(tmp_path / "out").values()} == {torch.float32}
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").dtype == torch.float32


def test_wrong_input_is_status_2_and_overwrites_nothing(finished, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")

    assert export(finished, "--out", tmp_path) == export(finished, "--out", tmp_path / "notes.txt") == 2
    assert export(tmp_path / "absent", "--out", tmp_path / "out") == export("gs://bucket", "--out", "out") == 2
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


OWN_CODE = """
import transformers

class MyConfig(transformers.LlamaConfig):
    model_type = "my_llama"

class MyLM(transformers.LlamaForCausalLM):
    config_class = MyConfig
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    for name, code in {"my_model": f"from .part import SIZE\n{OWN_CODE}", "part": "SIZE = 1", "upload": "mine"}.items():
        (tmp_path / f"model/{name}.py").write_text(code)
    classes = {"AutoConfig": "my_model.MyConfig", "AutoModelForCausalLM": "my_model.MyLM"}
    settings = json.loads((tmp_path / "model/config.json").read_text()) | {
        "model_type": "my_llama",
        "auto_map": classes,
    }
    (tmp_path / "model/config.json").write_text(json.dumps(settings))
    run = train(job_config(tmp_path, tmp_path / "model"), "model.trust_remote_code=true").folder

    assert export(run, "--out", tmp_path / "out") == 2
    assert export(run, "--out", tmp_path / "out", "--trust-remote-code") == 0

    for folder in (tmp_path / "out", run / "hf"):
        assert sorted(path.stem for path in folder.glob("*.py")) == ["my_model", "part"]
        assert (
            type(transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)).__name__ == "MyLM"
        )
    assert_bit_equal(stored_tensors(tmp_path / "out"), stored_tensors(run / "hf"))


def _growth_in_export(*arguments):
    process, sizes = psutil.Process(), []

    def watch():
        while True:
            sizes.append(process.memory_info().rss)
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    assert export_here(*arguments) == 0
    return max(sizes) - sizes[0]


@pytest.mark.slow
def test_the_memory_of_an_export_is_about_one_shard(tmp_path):
    tiny_config("llama", hidden_size=1024, intermediate_size=3072, num_hidden_layers=20).save_pretrained(
        tmp_path / "model"
    )
    config = job_config(tmp_path, tmp_path / "model", [{"input_ids": [5, 6]}])
    run = train(config, "model.pretrained=false", "export=null", ranks=2, recipe=llmft.Recipe).folder

    [growth] = run_ranks(1, _growth_in_export, run, "--out", tmp_path / "out", "--max-shard-size", 0.11)

    assert sum(path.stat().st_size for path in tmp_path.glob("out/*.safetensors")) > 1e9
    assert growth < 0.3e9
