"""A run stays on the commit of the hub's model that it started from. The hub here is an offline cache."""

import json
import shutil

import huggingface_hub
import pytest

from llmft import ConfigError, load_config
from llmft.inference.exported import ExportedModel
from llmft.parallel.ranks import gather
from tests.export.test_export import OWN_CODE, stored_tensors
from tests.model.lora.test_lora import with_lora
from tests.support import jobs
from tests.support.jobs import job_config, train
from tests.support.models import CHATML, save_with_tokenizer
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain
from tests.support.resuming import ProbedRecipe, assert_bit_equal, assert_same_records
from tests.support.talking import ROWS

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40


def _on_the_hub(cache, function, *arguments):
    import transformers.utils.hub

    huggingface_hub.constants.HF_HUB_OFFLINE, huggingface_hub.constants.HF_HUB_CACHE = True, cache
    vars(transformers.utils.hub).update(_is_offline_mode=True, TRANSFORMERS_CACHE=cache)
    return function(*arguments)


def _final_norm_of(folder):
    return ExportedModel(folder, None, False)._model.model.norm.weight.data


class Stops(ProbedRecipe):
    def __init__(self, config):
        super().__init__(config, stop_after=2)


class Hub:
    def __init__(self, folder):
        self.cache, self.repository = str(folder), folder / "models--owner--model"
        (self.repository / "refs").mkdir(parents=True)
        save_with_tokenizer("llama", self.at(OLD), CHATML)
        model = load_plain(save_with_tokenizer("llama", self.at(NEW), CHATML.replace("assistant\n", "assistant\n\n")))
        model.model.norm.weight.data *= 2
        model.save_pretrained(self.at(NEW))
        self.point("main", OLD)

    def at(self, commit):
        return self.repository / "snapshots" / commit

    def point(self, branch, commit):
        (self.repository / "refs" / branch).write_text(commit)

    def train(self, config, *overrides, ranks=1, recipe=ProbedRecipe):
        return run_ranks(ranks, _on_the_hub, self.cache, jobs._train, recipe, config, overrides)[0]

    def export(self, *arguments):
        return run_ranks(1, _on_the_hub, self.cache, jobs.export_here, *arguments)[0]


@pytest.fixture
def hub(tmp_path):
    return Hub(tmp_path / "hub")


@pytest.fixture
def config(tmp_path):
    return job_config(tmp_path, NAME, ROWS) | {"max_duration": "4ba"}


@pytest.mark.sweep(ci="False")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_run_resumes_and_exports_on_its_commit_after_the_hub_has_moved_on(has_adapter, hub, config, tmp_path):
    config = with_lora(config) if has_adapter else config
    unbroken = train(config, f"model.pretrained_model_name_or_path={hub.at(OLD)}", f"save_folder={tmp_path / 'local'}")
    hub.train(config, recipe=Stops)
    hub.point("main", NEW)

    job = hub.train(config, ranks=2)

    assert_same_records(job.records, unbroken.records)
    assert OLD in (job.folder / "hf/README.md").read_text()
    assert load_config(job.folder / "config.yaml").model.revision == OLD
    assert hub.export(job.folder, "--out", tmp_path / "out") == 0
    assert_bit_equal(stored_tensors(tmp_path / "out"), stored_tensors(job.folder / "hf"))


@pytest.mark.sweep
def test_a_revision_picks_the_weights_and_the_tokenizer_and_another_is_refused(hub, config, tmp_path):
    hub.point("next", NEW)
    job = hub.train(with_lora(config), "model.revision=next", "export.merge_adapter=false")

    local = [f"model.pretrained_model_name_or_path={hub.at(NEW)}", f"save_folder={tmp_path / 'local'}"]
    assert_same_records(job.records, train(config, *local).records)
    assert json.loads((job.folder / "hf/adapter_config.json").read_text())["revision"] == NEW
    [asked] = run_ranks(1, _on_the_hub, hub.cache, _final_norm_of, job.folder / "hf")
    assert_bit_equal(asked, load_plain(hub.at(NEW)).model.norm.weight.data)
    with pytest.raises(ConfigError, match=r"differs in .*model .*name the commit that it started from"):
        hub.train(config, f"model.revision={OLD}")


class NotesItsCode(ProbedRecipe):
    def build_model(self):
        self.probe.commits = gather((model := super().build_model()).model.commit)
        return model


@pytest.mark.sweep
def test_every_rank_runs_the_code_of_the_runs_commit(hub, config):
    for commit in (OLD, NEW):
        (hub.at(commit) / "my_model.py").write_text(f"{OWN_CODE}    commit = {commit!r}\n")
        classes = {"AutoConfig": "my_model.MyConfig", "AutoModelForCausalLM": "my_model.MyLM"}
        settings = json.loads((hub.at(commit) / "config.json").read_text())
        (hub.at(commit) / "config.json").write_text(
            json.dumps(settings | {"model_type": "my_llama", "auto_map": classes})
        )

    job = hub.train(config, f"model.revision={NEW}", "model.trust_remote_code=true", ranks=2, recipe=NotesItsCode)

    assert job.probe.commits == [NEW, NEW]


@pytest.mark.sweep
def test_a_run_may_go_on_from_a_copy_of_its_commit(hub, config, tmp_path):
    hub.train(config, recipe=Stops)
    copy = shutil.copytree(hub.at(OLD), tmp_path / "copy")

    assert list(hub.train(config, f"model.pretrained_model_name_or_path={copy}").probe.examples) == [3, 4]
    with pytest.raises(ConfigError, match=r"model\.revision: a local folder has no revisions"):
        load_config(config, [f"model.pretrained_model_name_or_path={copy}", f"model.revision={OLD}"])
