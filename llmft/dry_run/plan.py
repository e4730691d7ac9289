"""What `llmft plan` says: a config's forecast on a machine that need not be here."""

import contextlib
import copy
import dataclasses
import functools
import math
import sys
from typing import Any

import torch

from llmft.config import Config
from llmft.config.schema import ParallelismConfig
from llmft.config.units import shown
from llmft.data.tokenize.loading import load_tokenizer
from llmft.dry_run.example_sizes import RunLength, example_sizes, finds_its_files
from llmft.dry_run.step_time import Speeds, step_time
from llmft.hardware.precision import PRECISIONS
from llmft.memory.footprint import Footprint
from llmft.memory.forecast import Forecast, Machine, expected_footprint, forecast, longest_example, remedies
from llmft.model.checks.layer_kinds import cover
from llmft.model.checks.tiles import may_have_tiles
from llmft.model.loading.architecture import balances_experts, length_limit
from llmft.optim.groups import describe_groups
from llmft.optim.optimizers import check_optimizer, state_bytes
from llmft.optim.streamed import require_row_by_row
from llmft.parallel.dims import CONTEXT, ParallelDims
from llmft.run.first_adapter import find_first_adapter, take_adapter_as_model
from llmft.runtime import ConfigError
from llmft.sharding.plan import build_fsdp_plan
from llmft.training.blueprint import Blueprint
from llmft.training.when_to_compile import layers_to_try, repays_compiling

_LORA = {"peft_type": "LORA", "r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
_LORA_OVERRIDES = tuple(f"model.peft_config.{key}={value}" for key, value in _LORA.items())
_CONTEXTS = (2, 4, 8, 16, 32, 64)

Report = dict[str, Any]


def plan_memory(
    config: Config, gpus: int, machine: Machine, speeds: Speeds | None = None, reads_data: bool = True
) -> Report:
    """It takes the GPUs to have bf16 and every fast kernel."""
    take_adapter_as_model(config := copy.copy(config))
    find_first_adapter(config)
    reads_data = reads_data and finds_its_files(config)
    blueprint = Blueprint(config, reads_data)
    machine = dataclasses.replace(machine, flops=speeds.usual_flops) if speeds else machine
    model, dims = _empty_model(config, blueprint), ParallelDims(1, gpus, config.parallelism.context)
    longest, share, length = example_sizes(config, blueprint, dims, reads_data)
    footprint = _footprint(config, blueprint, model, gpus, machine).with_examples_of(longest)
    outlook_of = functools.partial(_as_it_runs, length or RunLength(sys.maxsize, share * dims.context))
    given = outlook_of(config, footprint, machine, share)
    ways = [] if given.fits else remedies(config, footprint, machine, share, outlook_of)
    if not given.fits and not ways:
        ways = _with_an_adapter(config, blueprint, gpus, machine, share, longest, outlook_of)
    fitting = [given] if given.fits else ways
    return _summary(given) | {
        "modelled_step_seconds": step_time(fitting[0], share, speeds) if speeds and fitting else None,
        "assumed_tflops": speeds.flops / 1e12 if speeds else None,
        "model": config.model.pretrained_model_name_or_path,
        "first_adapter": config.model.pretrained_lora_id_or_path,
        "trained_parameters": footprint.shapes.total.trained,
        "parameter_groups": describe_groups(model, config.optimizer) or None,
        "gpus": gpus,
        "gpu_memory": int(machine.gpu_memory),
        "max_seq_len": config.max_seq_len,
        "longest_in_the_data": longest if length else None,
        "longest_that_fits": (most := longest_example(config, footprint, machine)),
        "length_limit": length_limit(blueprint.architecture, blueprint.kind)[0],
        "gpus_to_share_it": _gpus_to_share(config, blueprint, model, gpus, machine, longest)
        if 0 < most < longest
        else None,
        "overrides": list(ways[0].overrides) if ways else [],
        "ways_to_fit": list(map(_summary, ways)),
    }


def as_text(report: Report) -> str:
    heading = f"{report['model']} on {report['gpus']} x {shown(report['gpu_memory'])}"
    rows = {f"A GPU's {part.replace('context', 'CUDA context')}": size for part, size in report["gpu"].items()} | {
        "A node's host memory": report["host"],
        "A node's offload files": report["offload_files"],
        "A checkpoint": report["checkpoint"],
    }
    longest = report["longest_in_the_data"]
    examples = f"the data's examples, of up to {longest:,}" if longest else f"examples of {report['max_seq_len']:,}"
    lines = [f"{heading}, with {examples} tokens:"]
    start = f", from the adapter {report['first_adapter']}" if report["first_adapter"] else ""
    groups = f": {report['parameter_groups']}" if report["parameter_groups"] else ""
    lines.append(f"  {report['trained_parameters']:,} parameters train{start}{groups}")
    lines += [f"  {name:<26}{shown(size):>12}" for name, size in rows.items() if size]
    if most := report["longest_that_fits"]:
        limit = report["length_limit"] or most
        beyond = f", but the model's own limit is {limit:,}" if limit < most else ""
        lines.append(f"The longest example that fits in memory has {most:,} tokens{beyond}.")
    if count := report["gpus_to_share_it"]:
        lines.append(f"For longer ones, {count} GPUs are enough if they share each: --gpus {count} {CONTEXT}={count}")
    if report["fits"]:
        return "\n".join([*lines, f"It fits, with {_microbatches(report)}.", *_step_time(report, "A step")])
    if not report["ways_to_fit"]:
        return "\n".join([*lines, "It does not fit, and no setting makes it; lower max_seq_len, or add GPUs."])
    lines.append("It does not fit. Any of these overrides makes it, the fastest first:")
    for way in report["ways_to_fit"]:
        lines.append(f"  {' '.join(way['overrides'])}")
        lines.append(f"    {shown(way['gpu']['total'])} a GPU, {shown(way['host'])} a host, {_microbatches(way)}")
    used = " ".join(override for way in report["ways_to_fit"] for override in way["overrides"])
    notes = {"adamw_8bit": "adamw_8bit changes the result very little.", "model.": "LoRA and nf4 change the result."}
    lines += [note for word, note in notes.items() if word in used]
    return "\n".join([*lines, *_step_time(report, "With the first, a step")])


def _empty_model(config: Config, blueprint: Blueprint) -> Any:
    settings, dtype = config.tokenizer, PRECISIONS.get(config.precision, torch.bfloat16)
    adds_tokens = settings.add_tokens or settings.name or settings.chat_template not in ("auto", "none")
    return blueprint.empty_model(
        config.model, dtype, load_tokenizer(config) if adds_tokens or config.first_adapter else None
    )


def _footprint(config: Config, blueprint: Blueprint, model: Any, gpus: int, machine: Machine) -> Footprint:
    assert config.max_seq_len is not None
    dtype = PRECISIONS.get(config.precision, torch.bfloat16)
    plan = build_fsdp_plan(
        model, config.fsdp_config, world_size=gpus, ranks_per_node=machine.ranks_per_node, compute_dtype=dtype
    )
    optimizer = check_optimizer(config.optimizer)
    if plan.offload == "nvme":
        require_row_by_row(optimizer)
    footprint = expected_footprint(
        config, model, plan, torch.device("cuda"), state_bytes(optimizer), config.max_seq_len
    )
    where = {"world_size": gpus, "ranks_per_node": machine.ranks_per_node}
    other = blueprint.teacher
    teacher = other.footprint(dtype, footprint.device, config.max_seq_len, **where) if other else None
    answers = max(1, len(blueprint.keys.answers))
    footprint = dataclasses.replace(footprint, flops=machine.flops, teacher=teacher, answers=answers)
    blocks = plan.blocks_of(model)
    return dataclasses.replace(
        footprint,
        is_on_kernels=cover(layers_to_try(config, model, footprint), blocks),
        has_tiles=may_have_tiles(blocks) and not balances_experts(model.config),
    ).with_context(config.parallelism.context)


def _as_it_runs(length: RunLength, config: Config, footprint: Footprint, machine: Machine, *rest: Any) -> Forecast:
    """As `forecast`. The run is compiled if that repays its time."""
    if config.compile == "auto":
        limit = machine.gpu_memory - footprint.outside_the_allocator
        footprint = dataclasses.replace(footprint, is_compiled=repays_compiling(config, footprint, *length, limit))
    return forecast(config, footprint, machine, *rest)


def _gpus_to_share(
    config: Config, blueprint: Blueprint, model: Any, gpus: int, machine: Machine, longest: int
) -> int | None:
    """More than there are, since `remedies` has tried those."""
    for count in (count for count in _CONTEXTS if count > gpus):
        shared = dataclasses.replace(config, parallelism=ParallelismConfig(context=count))
        nodes = dataclasses.replace(machine, ranks_per_node=min(count, 8))
        footprint = _footprint(shared, blueprint, model, count, nodes).with_examples_of(longest)
        if footprint.is_packed and forecast(shared, footprint, nodes, 0).fits:
            return count
    return None


def _with_an_adapter(
    config: Config, blueprint: Blueprint, gpus: int, machine: Machine, share: int, longest: int, outlook_of: Any
) -> list[Forecast]:
    """The last resort, since it changes what is trained."""
    ways, lora = [], () if config.model.peft_config else _LORA_OVERRIDES
    for quantization, overrides in [(None, lora), ("nf4", (*lora, "model.quantization=nf4"))]:
        if overrides and config.model.quantization is None:
            settings: Any = {"peft_config": config.model.peft_config or _LORA, "quantization": quantization}
            changed = dataclasses.replace(config, model=dataclasses.replace(config.model, **settings))
            with contextlib.suppress(ConfigError):
                footprint = _footprint(changed, blueprint, _empty_model(changed, blueprint), gpus, machine)
                footprint = footprint.with_examples_of(longest)
                alone = outlook_of(changed, footprint, machine, share)
                for way in [alone] if alone.fits else remedies(changed, footprint, machine, share, outlook_of)[:1]:
                    ways.append(dataclasses.replace(way, overrides=(*overrides, *way.overrides)))
    return ways


def _summary(outlook: Forecast) -> Report:
    footprint, stays = outlook.footprint, outlook.footprint.plan.offload == "none"
    gpu = {
        "weights": footprint.weights * stays,
        "gradients": footprint.gradients * stays,
        "optimizer": footprint.optimizer * stays,
        "activations": footprint.training(outlook.budget) - outlook.spared,
        "context": footprint.outside_the_allocator,
    }
    return {
        "fits": outlook.fits,
        "overrides": list(outlook.overrides),
        "microbatch_tokens": outlook.packed_tokens,
        "recomputed_blocks": outlook.budget.recomputed,
        "savings": outlook.budget.described(footprint.shapes.block_count),
        "gpu": {part: int(size) for part, size in (gpu | {"total": outlook.gpu - outlook.spared}).items()},
        "host": int(outlook.host),
        "offload_files": int(outlook.machine.ranks_per_node * footprint.in_files),
        "checkpoint": int(footprint.shapes.total.trained * (4 + footprint.state_bytes)),
    }


def _microbatches(summary: Report) -> str:
    return " and ".join(filter(None, [f"{summary['microbatch_tokens']:,} tokens a microbatch", summary["savings"]]))


def _step_time(report: Report, subject: str) -> list[str]:
    if (seconds := report["modelled_step_seconds"]) is None:
        return []
    shown_as = {name: f"{value:,.{max(0, 1 - math.floor(math.log10(value or 1)))}f}" for name, value in seconds.items()}
    time = "about {compute} s"
    if seconds["communication"]:
        time = "{least} to {most} s, with {compute} s of computing and {communication} s of communication"
    return [
        f"{subject} takes {time.format(**shown_as)}.",
        f"That is a model, not a measurement, for GPUs of {report['assumed_tflops']:g} TFLOPS (--tflops).",
    ]
