"""No rank decides alone. What one host or a shared card would hide is traced."""

import datetime
import json
import os
import shutil
import socket
import types
from unittest import mock

import composer
import psutil
import pytest
import torch
import torch.distributed as dist
import transformers

import llmft
from llmft.hardware.precision import Hardware
from llmft.model.checks import compile_cache, probe
from llmft.parallel import ranks
from llmft.parallel.nodes import roll_call
from llmft.runtime import ConfigError, RunError
from llmft.sharding.apply import reshard
from llmft.training import main
from tests.parallel.test_roll_call import CONFIG
from tests.support.jobs import RecordingRecipe, _train, assert_equals_plain_loop, job_config, train, write_rows
from tests.support.models import tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import likeliest_tokens, load_plain
from tests.support.resuming import assert_same_records
from tests.support.talking import chat, talking_config

SOON = "dist_timeout=20"


@pytest.fixture
def config(saved_model, tmp_path):
    return job_config(tmp_path, saved_model("llama"))


@pytest.mark.sweep
def test_samples_stop_on_all_ranks_at_a_token_that_only_the_generation_config_names(tmp_path):
    config, folder = talking_config(tmp_path), tmp_path / "model"
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(chat("say ab"), add_special_tokens=False)
    stop = likeliest_tokens(load_plain(folder), prompt, 3, [])[-1]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, stop], "max_time": 1e-9}))
    ask = "samples={prompts: [say ab], max_new_tokens: 9}"

    alone, sharded = (train(config, ask, SOON, f"save_folder={tmp_path / str(n)}", ranks=n) for n in (1, 2))

    assert sharded.lines("samples.jsonl") == alone.lines("samples.jsonl")
    expected = transformers.AutoTokenizer.from_pretrained(folder).decode(
        likeliest_tokens(load_plain(folder), prompt, 9, [2, stop])
    )
    assert alone.lines("samples.jsonl")[0]["samples"][0]["answer"] == expected


def _joining_on_a_node_of_eight_gpus():
    """What the process group is started with."""
    calls, own = [], torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    start = dist.init_process_group

    class Card(composer.devices.DeviceGPU):
        dist_backend = "nccl"

        def __init__(self, **settings):
            pass

        def tensor_to_device(self, tensor):
            return types.SimpleNamespace(device=own)

    def on_gloo(backend, timeout=None, device_id=None):
        calls.append((backend, device_id, timeout))
        start("gloo", timeout=timeout)

    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 8),
        mock.patch.object(ranks, "DeviceGPU", Card),
        mock.patch.object(dist, "init_process_group", on_gloo),
        mock.patch.object(dist, "new_group"),
    ):
        ranks.start_rank(77)
    return calls


def test_the_group_is_bound_to_the_ranks_own_gpu_and_takes_host_tensors_too():
    calls = run_ranks(4, _joining_on_a_node_of_eight_gpus, ranks_per_node=2)

    timeout = datetime.timedelta(seconds=77)
    assert calls == [[("cpu:gloo,cuda:nccl", torch.device("cuda", index), timeout)] for index in (0, 1, 0, 1)]


def _interface_on_a_host_with_two_networks():
    """As under Slurm on Debian, where the first node's name stands for a loopback address on that node."""
    node = int(os.environ["NODE_RANK"])
    own = {"lo": "127.0.0.1", "eth0": f"192.0.2.{node + 1}", "ib0": f"198.51.100.{node + 1}"}
    names = {os.environ["MASTER_ADDR"]: "127.0.1.1" if node == 0 else "198.51.100.1"}

    class Routed(mock.MagicMock):
        def __enter__(self):
            return self

        def connect(self, address):
            self.getsockname.return_value = [own["lo" if address[0].startswith("127.") else "ib0"]]

    del os.environ["GLOO_SOCKET_IFNAME"]
    addresses = {name: [types.SimpleNamespace(address=address)] for name, address in own.items()}
    routes = mock.Mock(socket=lambda *kind: Routed(), SOCK_DGRAM=socket.SOCK_DGRAM)
    routes.getaddrinfo = lambda host, port, type: [(0, 0, 0, "", (names.get(host, host), port))]
    with (
        mock.patch("llmft.parallel.interfaces.socket", routes),
        mock.patch.object(psutil, "net_if_addrs", return_value=addresses),
    ):
        roll_call(llmft.load_config(CONFIG))
    return os.environ.get("GLOO_SOCKET_IFNAME")


def test_every_node_picks_the_interface_that_routes_to_the_others():
    assert run_ranks(3, _interface_on_a_host_with_two_networks, ranks_per_node=1) == ["ib0"] * 3


class FailsAlone(RecordingRecipe):
    """The last rank fails after the pass whose number is in the run's name."""

    def build_fast_paths(self, model, plan):
        logits, passes = probe.Probe.logits, []

        def failing(*arguments, **options):
            passes.append(result := logits(*arguments, **options))
            probe.require(len(passes) != int(self.config.run_name) or ranks.rank() == 0, "it failed on one rank")
            return result

        with mock.patch.object(probe.Probe, "logits", failing):
            return super().build_fast_paths(model, plan)


@pytest.mark.sweep(ci="10-padded")
@pytest.mark.parametrize(("number", "outcome"), [(1, "plain loss"), (2, "plain loss"), (10, "padded"), (15, "padded")])
def test_a_check_that_fails_on_one_rank_between_its_passes_fails_on_all(number, outcome, config, saved_model):
    job = train(config | {"run_name": str(number)}, SOON, ranks=2, recipe=FailsAlone)

    assert outcome in job.fast_paths.description
    assert "it failed on one rank" in job.fast_paths.description
    assert_equals_plain_loop(job, saved_model("llama"))


def _precision_on(capabilities, asked):
    ranks.start_rank(20)
    cards = {"get_device_capability": lambda device: capabilities[ranks.rank()], "get_device_name": lambda device: "T4"}
    with mock.patch.multiple(torch.cuda, **cards):
        try:
            return Hardware.resolve(llmft.load_config(CONFIG, [f"precision={asked}"]), torch.device("cuda")).precision
        except ConfigError as error:
            return str(error)


@pytest.mark.parametrize(
    ("asked", "outcome"), [("auto", "amp_fp16"), ("amp_bf16", "precision: T4 has no bf16; use amp_fp16 or fp32.")]
)
def test_unlike_cards_get_one_precision(asked, outcome):
    assert run_ranks(2, _precision_on, [(9, 0), (7, 5)], asked) == [outcome] * 2


class LosesItsDriversMemory(llmft.Recipe):
    def build_model(self):
        model = super().build_model()

        def fail(*arguments):
            if model.training and ranks.rank() == 1:
                raise RuntimeError(self.config.run_name)

        model.model.model.layers[1].mlp.register_forward_hook(fail)
        return model


@pytest.mark.sweep
@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "NCCL error in: X.cpp, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
    ],
    ids=["cuda", "nccl"],
)
def test_a_rank_whose_driver_is_out_of_memory_ends_at_once_with_the_cause(message, config):
    config = llmft.load_config(config | {"run_name": message}, [SOON])

    with pytest.raises(RunError, match=r"CUDA or NCCL itself is out of memory on rank 1 .*lower max_device_memory"):
        run_ranks(2, main._run, LosesItsDriversMemory, config)


class AsksTheInnerModel(RecordingRecipe):
    def build_callbacks(self):
        answers = self.probe = []

        class Ask(composer.Callback):
            @torch.no_grad()
            def batch_end(self, state, logger):
                inner, ids = state.model.model, state.device.tensor_to_device(torch.tensor([[5, 6, 7]]))
                written = inner.generate(ids, max_new_tokens=4, do_sample=False, eos_token_id=None)
                answers.append((written[0, 3:].tolist(), inner(ids).logits.cpu(), inner.model(ids)[0].cpu()))

        return [*super().build_callbacks(), Ask()]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("count", "strategy", "gpu"),
    [
        (1, "auto", False),
        (2, "FULL_SHARD", False),
        (2, "SHARD_GRAD_OP", False),
        pytest.param(2, "FULL_SHARD", True, marks=pytest.mark.gpu),
    ],
)
def test_a_callback_may_call_the_inner_model_as_any_other(count, strategy, gpu, config, saved_model):
    settings = [f"fsdp_config.sharding_strategy={strategy}", "precision=fp32", SOON]
    job = train(config, *settings, ranks=count, recipe=AsksTheInnerModel, gpu=gpu)

    model, ids = load_plain(job.folder / "hf"), torch.tensor([[5, 6, 7]])
    tokens, logits, states = job.probe[-1]
    assert tokens == likeliest_tokens(model, [5, 6, 7], 4, [])
    torch.testing.assert_close((logits, states), (model(ids).logits, model.model(ids)[0]))
    assert job.fast_paths.description.startswith("packed")
    assert_equals_plain_loop(job, saved_model("llama"))


class NotesTimeouts(llmft.Recipe):
    """`probe` has the ranks and the timeout of each group that holds a weight."""

    def build_optimizer(self, model):
        reshard(model)
        groups = next(model.parameters()).device_mesh.get_all_groups()
        backends = {group: group._get_backend(self.hardware.device) for group in groups}
        self.probe = [(dist.get_process_group_ranks(g), backends[g].options._timeout.seconds) for g in groups]
        return super().build_optimizer(model)


@pytest.mark.sweep
@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch has no HYBRID_SHARD on a CPU")
@pytest.mark.parametrize(
    ("strategy", "members"),
    [("HYBRID_SHARD", [[0, 2], [0, 1]]), ("NO_SHARD", [[0, 1, 2, 3], [0]]), ("FULL_SHARD", [[0, 1, 2, 3]])],
)
def test_the_timeout_reaches_every_group(strategy, members, config):
    settings = [f"fsdp_config.sharding_strategy={strategy}", "dist_timeout=77", "max_duration=1ba"]
    job = train(config, *settings, ranks=4, ranks_per_node=2, recipe=NotesTimeouts)

    assert job.probe == [(each, 77) for each in members]


def _loaded_from_the_compile_cache():
    """In the second of two jobs. The compiler's results hold the index of their GPU, and serve no other."""
    ranks.start_rank(20)
    device, loaded = torch.device("cuda", int(os.environ["LOCAL_RANK"])), []
    results = {"save_cache_artifacts": lambda: (str(device).encode(), None), "load_cache_artifacts": loaded.append}
    with (
        mock.patch.multiple(torch.compiler, **results),
        mock.patch.object(torch.cuda, "get_device_name", return_value="A"),
    ):
        for _ in range(2):
            with compile_cache.compile_cache(
                probe.Probe(model := llmft.CausalLM(tiny_model("llama")), device, model.paths)
            ):
                ranks.gather(None)
            ranks.gather(None)
    return loaded


def test_every_gpu_of_every_node_starts_with_its_own_compiled_code(tmp_path):
    loaded = run_ranks(4, _loaded_from_the_compile_cache, ranks_per_node=2, variables={"LLMFT_CACHE": tmp_path})

    assert loaded == [[b"cuda:0"], [b"cuda:1"]] * 2


def _in_the_nodes_own_folder(folder, config):
    os.chdir(folder / f"node{os.environ['RANK']}")
    return _train(RecordingRecipe, config, ["model.pretrained_model_name_or_path=model", SOON])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"num_hidden_layers": 1}, r"model: rank 1 has another config\.json"),
        ("tokenizer_config.json", {"eos_token": "<|im_end|>"}, "rank 1 has .*other"),
    ],
)
def test_nodes_whose_copies_of_the_model_differ_are_refused(file, change, message, tmp_path):
    config = talking_config(tmp_path)
    for node in (0, 1):
        path = shutil.copytree(tmp_path / "model", tmp_path / f"node{node}/model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))

    with pytest.raises(ConfigError, match=message):
        run_ranks(2, _in_the_nodes_own_folder, tmp_path, config)


class SeesAnotherLoss(RecordingRecipe):
    """On the last rank, each evaluation gives a lower one."""

    def build_callbacks(self):
        class Shift(composer.Callback):
            def eval_end(self, state, logger):
                if ranks.rank() == 1:
                    state.eval_metric_values["Loss"] -= 99 * state.timestamp.batch.value

        return [Shift(), *super().build_callbacks()]


@pytest.mark.sweep
def test_early_stopping_goes_by_one_ranks_loss(config, tmp_path):
    config |= {"early_stopping": {"patience": 1, "min_delta": 9}, "eval_interval": "1ba"}
    config["eval_loader"] = {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", [{"input_ids": [5, 6, 7]}])}}
    job = train(config, SOON, ranks=2, recipe=SeesAnotherLoss)

    assert len(job.steps) == 2
    assert_same_records(job.records, train(config, f"save_folder={tmp_path / 'alone'}").records)
