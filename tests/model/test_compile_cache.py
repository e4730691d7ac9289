"""A job on a node that has never compiled uses what an earlier job compiled."""

import pytest
import torch

from tests.support.jobs import RecordingRecipe, job_config, token_rows, train
from tests.support.models import tiny_model


class CountsCompilations(RecordingRecipe):
    def run(self):
        super().run()
        counts = torch._dynamo.utils.counters["inductor"]
        self.probe = {outcome: counts[f"fxgraph_cache_{outcome}"] for outcome in ("hit", "miss")}


@pytest.mark.slow
def test_a_new_node_compiles_no_graph_again_and_a_damaged_file_is_replaced(saved_model, tmp_path):
    def on_node(name):
        variables = {"LLMFT_CACHE": tmp_path / "cache", "TORCHINDUCTOR_CACHE_DIR": tmp_path / name}
        config = job_config(tmp_path, saved_model("llama")) | {"compile": True}
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        return train(config, f"save_folder={folder}", recipe=CountsCompilations, variables=variables)

    first, second = on_node("first"), on_node("second")

    assert first.probe["miss"] > 0
    assert second.probe == {"hit": sum(first.probe.values()), "miss": 0}
    assert [step["loss"] for step in second.steps] == [step["loss"] for step in first.steps]

    [file] = (tmp_path / "cache/compiled").glob("*.gz")
    damaged = file.read_bytes()[:1000]
    file.write_bytes(damaged)

    assert on_node("second").fast_paths.compiled
    assert len(file.read_bytes()) > len(damaged)


class CountsGraphs(RecordingRecipe):
    """`probe` has the number of graphs after the start-up checks, and at the end."""

    def build_fast_paths(self, model, plan):
        fast_paths = super().build_fast_paths(model, plan)
        self.probe = [torch._dynamo.utils.counters["stats"]["unique_graphs"]]
        return fast_paths

    def run(self):
        super().run()
        self.probe.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@pytest.mark.gpu
def test_no_length_is_compiled_anew_with_a_cold_cache_or_a_warm_one(tmp_path):
    """Large enough for the compiler to choose other kernels than for the last step, which has one row."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "head_dim": 64}
    tiny_model("llama", **sizes).save_pretrained(tmp_path / "model")
    config = job_config(tmp_path, tmp_path / "model", token_rows(2 * 96 + 1, longest=250))
    config |= {"global_train_batch_size": 96, "compile": True, "export": None}
    variables = {"LLMFT_CACHE": tmp_path / "cache", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "node"}

    for name in ("cold", "warm"):
        job = train(config, f"save_folder={tmp_path / name}", recipe=CountsGraphs, variables=variables, gpu=True)

        assert job.probe == [2, 2], "the last block's, and that of the others"
