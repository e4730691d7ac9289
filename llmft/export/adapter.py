"""Writes a folder that plain peft loads as an adapter."""

import re
import shutil
from collections.abc import Mapping

from safetensors.torch import save_file

from llmft.checkpoint.tree import Tensors
from llmft.export.folder import ADAPTER_MARK, ADAPTER_WEIGHTS
from llmft.export.settings_files import Values, editing
from llmft.export.weights import Reader, Target, require_finite, writing
from llmft.model.lora.adapter import NAME
from llmft.model.lora.dora import MAGNITUDE
from llmft.model.lora.token_rows import ROWS


def write_adapter(names: Mapping[str, str], read: Reader, target: Target) -> None:
    """Every rank must call this. `names` are the `stored_names` of what trains, within the transformers model."""
    # peft gives a tied head the embedding's rows by itself.
    kept = [name for name, first in names.items() if first.endswith(name) or not name.endswith(ROWS)]
    precision, folder = target.precision, target.folder
    tensors = {name: precision.narrowed(name, read(name), precision.dtype).clone() for name in kept}
    with writing(folder):
        if target.files is None:
            return
        require_finite(tensors)
        folder.storage.discard_draft()
        draft = folder.storage.draft()
        target.files.copy_to(draft, is_adapter=True)
        target.add_card(draft)
        if prefixes := target.files.prefixes:
            with editing(draft / ADAPTER_MARK) as settings:
                tensors = _for_both_classes(tensors, settings, prefixes)
        stored = {peft_name(name): tensors[name] for name in tensors}
        # transformers' own loading of an adapter looks for a token's rows under this name.
        stored |= {f"{peft_name(name)}.{NAME}": tensors[name].clone() for name in tensors if name.endswith(ROWS)}
        save_file(stored, draft / ADAPTER_WEIGHTS, {"format": "pt"})
        shutil.copymode(draft / ADAPTER_MARK, draft / ADAPTER_WEIGHTS)
        folder.publish(ADAPTER_MARK)


def _for_both_classes(tensors: Tensors, settings: Values, prefixes: Mapping[str, str]) -> Tensors:
    """peft goes by a layer's path, which differs between a text model and the one with its towers."""

    def twin(name: str) -> str:
        start = next((start for start in prefixes if f"{name}.".startswith(start)), "")
        return (prefixes.get(start, "") + f"{name}.".removeprefix(start)).removesuffix(".")

    stacks = settings.get("target_parameters") or []
    experts = tuple(f"{stack.rpartition('.')[0]}." for stack in stacks)
    layers = sorted(
        {name.partition(".lora_")[0] for name in tensors if ".lora_" in name and not name.startswith(experts)}
    )
    for key in ("rank_pattern", "alpha_pattern"):
        patterns = list(settings[key].items())
        for layer in layers + stacks:
            values = [value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer)]
            settings[key] |= {twin(layer): values[0]} if values else {}
    settings |= {"target_modules": sorted({*layers, *map(twin, layers)}), "exclude_modules": None}
    settings |= {"layers_to_transform": None, "layers_pattern": None}
    for key in filter(settings.get, ("modules_to_save", "target_parameters")):
        settings[key] = list(dict.fromkeys([*settings[key], *map(twin, settings[key])]))
    if rows := settings.get("trainable_token_indices"):
        settings["trainable_token_indices"] = {layer.rpartition(".")[2]: ids for layer, ids in rows.items()}
    return {twin(name): tensor.clone() for name, tensor in tensors.items()} | tensors


def peft_name(name: str) -> str:
    parts = name.split(".")
    kept = [part for before, part in zip(["", *parts], parts, strict=False) if part != NAME or "lora_" not in before]
    path = ".".join(["base_model.model", *kept]).replace(f"{MAGNITUDE}.weight", MAGNITUDE)
    return path.replace(f".{ROWS}", ".token_adapter.trainable_tokens_delta")
