"""Say whether a config fits your GPUs, and with which settings. Needs no GPU and no weights."""

import argparse
import contextlib
import json
import math
import sys

from llmft.cli.train import add_config_arguments
from llmft.config import checked, load_config
from llmft.config.types import Count, Size, Weight
from llmft.config.units import parse_size
from llmft.runtime import ConfigError
from llmft.runtime.console import quieten_libraries

_USUAL_GPUS_A_NODE = 8
_SPEEDS = {
    "--tflops": (790, "a GPU's real peak in bf16, for the step's time"),
    "--node-gbps": (2400, "gigabits a second between the GPUs of a node"),
    "--network-gbps": (400, "gigabits a second out of a node"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--gpus", metavar="N", type=int, default=1, help="on all nodes together (default: 1)")
    parser.add_argument("--gpu-memory", metavar="SIZE", help="of each, such as 40GiB (default: max_device_memory)")
    parser.add_argument("--gpus-per-node", metavar="N", type=int, help=f"default: up to {_USUAL_GPUS_A_NODE}")
    parser.add_argument("--host-memory", metavar="SIZE", help="of each node (default: enough)")
    for option, (default, meaning) in _SPEEDS.items():
        parser.add_argument(option, metavar="N", type=float, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--no-data", action="store_true", help="take every example to be of max_seq_len")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config, arguments.overrides)
    gpus, per_node = checked(arguments.gpus, Count, "--gpus"), arguments.gpus_per_node
    if per_node is None:
        per_node = max(count for count in range(1, _USUAL_GPUS_A_NODE + 1) if gpus % count == 0)
    elif per_node < 1 or gpus % per_node:
        raise ConfigError(f"--gpus-per-node {per_node}: use a number that divides --gpus {gpus}.")
    gpu_memory = min(_size(arguments.gpu_memory, "--gpu-memory"), _size(config.max_device_memory, "max_device_memory"))
    if gpu_memory == math.inf:
        raise ConfigError("--gpu-memory: missing; give each GPU's memory, such as --gpu-memory 40GiB.")
    host_memory = _size(arguments.host_memory, "--host-memory")
    given = zip([arguments.tflops, arguments.node_gbps, arguments.network_gbps], _SPEEDS, strict=True)
    tflops, node_gbps, network_gbps = (checked(value, Weight, option) for value, option in given)
    # Imported only now, so that a wrong config fails at once.
    from llmft.dry_run import plan
    from llmft.dry_run.step_time import Speeds
    from llmft.memory.forecast import Machine

    quieten_libraries()
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        speeds = Speeds(tflops * 1e12, node_gbps * 1e9 / 8, network_gbps * 1e9 / 8)
        result = plan.plan_memory(
            config, gpus, Machine(gpu_memory, host_memory, per_node), speeds, not arguments.no_data
        )
    print(json.dumps(result) if arguments.json else plan.as_text(result))
    return 0


def _size(text: str | None, option: str) -> float:
    return math.inf if text is None else parse_size(checked(text, Size, option)) or math.inf
