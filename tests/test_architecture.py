"""Rules about the source and the docs."""

import ast
import inspect
import re

import composer
import pytest
import torch

import llmft
from llmft.config import Config
from llmft.config.convert import all_keys
from llmft.training.trainer import Trainer
from tests.support import ROOT
from tests.support.jobs import job_config, train

SOURCES = sorted((ROOT / "llmft").rglob("*.py"))
# Each may import only what stands after it.
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "cluster",
    "entry",
    "recipe",
    "extensions",
    "trainer",
    "outputs",
    "loggers",
    "callbacks",
    "algorithms",
    "memory",
    "report",
    "checkpoint",
    "model",
    "data",
    "optim",
    "parallel",
    "config",
    "hub",
    "scratch",
    "compat",
    "lifetime",
    "signals",
    "console",
    "errors",
    "redaction",
]


def layer_of(name):
    return LAYERS.index(name if name in LAYERS else "__init__")


def imported_names(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    upward = [
        (source.name, name)
        for source in SOURCES
        for name in imported_names(source)
        if name.startswith("llmft.")
        and layer_of(name.split(".")[1]) < LAYERS.index(source.relative_to(ROOT).parts[1].removesuffix(".py"))
    ]

    assert upward == []


def test_private_names_of_torch_and_composer_are_used_in_two_files():
    private = re.compile(r"\b(torch|composer|dist|nn|state|trainer|unit|super\(\))(\.\w+)*\._[a-z]|\"_[a-z]+_base\"")

    # Those in library.py are Streaming's.
    sources = [source for source in SOURCES if source.name != "library.py"]

    assert [source.name for source in sources if private.search(source.read_text())] == ["compat.py", "trainer.py"]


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

    assert [key for key in keys if not re.search(rf"`{re.escape(key)}[`.]", page)] == []
