"""From a model's tensors to those of its source's files, which transformers renames, joins or splits as it loads them.

This file has every private name of transformers' loading.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from llmft.model.loading.ties import tied_names

Tensors = dict[str, torch.Tensor]
_CONVERTS = int(transformers.__version__.partition(".")[0]) >= 5


class StoredNames:
    """`names` are those in the source's files. Without them, tensors get the names that transformers would save."""

    def __init__(self, model: Any, names: Collection[str] | None):
        self._weights, self._has_source = model.state_dict(keep_vars=True), names is not None
        self._model, self._prefix = copy.copy(model), f"{model.base_model_prefix}."
        self._model._weight_conversions = None
        self.loaded_as: dict[str, str] = {}
        """By its name in the source, the model's name for each tensor that it loads."""
        self._renamed: dict[str, list[str]] = defaultdict(list)
        for name, own, is_converted in self._links(names) if names is not None else ():
            if own in self._weights:
                self.loaded_as[name] = own
                self._renamed[own] += [name] * (not is_converted)
        head = model.get_output_embeddings()
        is_new = head is not None and not any(self._weights[own] is head.weight for own in self.loaded_as.values())
        # transformers 4 refuses a head beside names without the prefix, as GPT-2's are.
        if is_new and not any(name.startswith(self._prefix) for name in self.loaded_as):
            self._renamed = {own: [own] * len(stored) for own, stored in self._renamed.items()}

    def stored(self, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        """`tensors` must hold all names of a tied weight, and all parts of one that is stored whole."""
        result: Tensors = {}
        others: Tensors = {}
        for aliases in tied_names((own, self._weights[own]) for own in tensors):
            tensor = tensors[aliases[0]]
            if names := [name for own in aliases for name in self._renamed.get(own, ())]:
                result |= {name: tensor.clone() if number else tensor for number, name in enumerate(names)}
            elif self._must_be_stored(aliases):
                others[aliases[0]] = tensor
        if _CONVERTS and others:
            others = transformers.core_model_loading.revert_weight_conversion(self._model, others)
        for name, tensor in others.items():
            # The parts of one tensor would else share its memory, which safetensors refuses.
            is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
            spellings = (
                each for each in (name.removeprefix(self._prefix), self._prefix + name) if each in self.loaded_as
            )
            name = name if name in self.loaded_as else next(spellings, name)
            result[name] = tensor.clone(memory_format=torch.contiguous_format) if is_part else tensor.contiguous()
        return result

    def _must_be_stored(self, aliases: list[str]) -> bool:
        """A constant that the source does without, the export does without too."""
        if any(own in self._renamed for own in aliases):
            return True
        is_constant = self._has_source and not isinstance(self._weights[aliases[0]], nn.Parameter)
        return not is_constant and aliases[0] not in (self._model._keys_to_ignore_on_save or ())

    def _links(self, names: Collection[str]) -> Iterator[tuple[str, str, bool]]:
        """Each name, the model's for it, and whether loading does more than to rename it."""
        model = self._model
        if not _CONVERTS:
            renamed = model._get_key_renaming_mapping(list(names), model._checkpoint_conversion_mapping)
            for name, own in renamed.items():
                spellings = own, name, self._prefix + own, own.removeprefix(self._prefix)
                yield name, next(filter(self._weights.__contains__, spellings), own), False
            return
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading

        conversions = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        for name in sorted(names, key=loading.dot_natural_key):
            own, pattern = loading.rename_source_key(
                name, renamings, converters, model.base_model_prefix, self._weights
            )
            is_misread = own not in self._weights and name in self._weights
            yield (name, name, False) if is_misread else (name, own, pattern is not None)
        model._weight_conversions = [each for each in conversions if each.was_used()]
