"""Rules about the source and the docs."""

import ast
import graphlib
import inspect
import re
from collections import defaultdict

import composer
import pytest
import torch

import llmft
from llmft.config import Config
from llmft.config.convert import all_keys
from llmft.config.schema import TaskConfig
from llmft.training.trainer import Trainer
from tests.support import ROOT
from tests.support.jobs import job_config, train

SOURCES = sorted((ROOT / "llmft").rglob("*.py"))
# The page's table has the folders in order: each may import only what stands after it.
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def folders_imported(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("llmft."):
            module = ROOT.joinpath(*node.module.split("."))
            for alias in node.names:
                folder = next(path for path in (module / alias.name, module, module.parent) if path.is_dir())
                yield folder.relative_to(ROOT / "llmft").parts


def imports_between_folders():
    folders = ((source, source.parent.relative_to(ROOT / "llmft").parts) for source in SOURCES)
    return {(own, other) for source, own in folders if own for other in folders_imported(source) if other != own}


def test_imports_run_down_the_architecture_pages_table():
    assert sorted(LAYERS) == sorted(path.parent.name for path in ROOT.glob("llmft/*/__init__.py"))
    assert [pair for pair in imports_between_folders() if LAYERS.index(pair[0][0]) > LAYERS.index(pair[1][0])] == []


def test_no_folders_import_each_other_at_any_depth():
    graph = defaultdict(set)
    for own, other in imports_between_folders():
        graph[own].add(other)

    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(LAYERS)


def test_the_product_patches_nothing_and_has_no_global_statement():
    assert [source.name for source in SOURCES if re.search(r"unittest|^\s+global ", source.read_text(), re.M)] == []


def test_the_trainers_overrides_take_composers_arguments():
    overrides = [name for name in vars(Trainer) if hasattr(composer.Trainer, name) and not name.startswith("__")]

    assert len(overrides) == 6
    for name in overrides:
        ours, theirs = (inspect.signature(getattr(owner, name)) for owner in (Trainer, composer.Trainer))
        assert list(ours.parameters) == list(theirs.parameters)


def test_the_flash_kernel_takes_the_arguments_that_compat_gives_it():
    names = [argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments]

    assert names[5:13] == [
        "max_q",
        "max_k",
        "dropout_p",
        "is_causal",
        "return_debug_mask",
        "scale",
        "window_size_left",
        "window_size_right",
    ]


class ChecksCompilerInputs(llmft.Recipe):
    def run(self):
        compile_with_inductor, symbolic = torch.compile, []

        def note_inputs(graph, example_inputs):
            inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
            symbolic.extend(node.name for node in inputs if "modules" in node.name and "parameters" not in node.name)
            return graph.forward

        torch.compile = lambda function, **options: compile_with_inductor(function, backend=note_inputs, **options)
        super().run()
        assert symbolic == []


@pytest.mark.sweep
@pytest.mark.skipif(torch.__version__ < "2.8", reason="the stock stack is not tuned")
def test_a_sharded_blocks_settings_are_constants_to_the_compiler(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))
    job = train(
        config, "compile=true", "packing=false", "fsdp_config.sharding_strategy=FULL_SHARD", recipe=ChecksCompilerInputs
    )

    assert job.fast_paths.compiled


def test_the_config_page_names_every_key():
    page = (ROOT / "docs" / "config.md").read_text()
    keys = [key.removeprefix("train_loader.") for key in all_keys(Config) if not key.startswith("eval_loader.")]
    keys += all_keys(TaskConfig)

    assert [key for key in keys if not re.search(rf"`{re.escape(key)}[`.]", page)] == []
