"""A job on a node that has never compiled uses what an earlier job compiled."""

import pytest
import torch

from tests.support.jobs import RecordingRecipe, job_config, train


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
