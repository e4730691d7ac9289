"""Puts off transformers' stacking and decoding of each weight until it is read, so that no host holds them all."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn


class Deferred(torch.Tensor):
    """Takes no memory until an operator needs its values. It then keeps them, so it can be written to as any tensor."""

    read: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, shape: Any, dtype: torch.dtype, read: Callable[[], torch.Tensor]) -> Any:
        deferred: Any = torch.empty((), dtype=dtype).expand(shape).as_subclass(cls)
        deferred.read = functools.cache(read)
        return deferred

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        first, options = arguments[0], options or {}
        if operator is torch.ops.aten.detach.default:
            return cls.of(first.shape, first.dtype, first.read)
        if operator.name() == "aten::_to_copy" and options.get("device") == torch.device("meta"):
            return torch.empty(first.shape, dtype=options.get("dtype", first.dtype), device="meta")
        if operator.name() == "aten::_to_copy" and options.get("device") in (None, first.device):
            read = first.read
            return cls.of(first.shape, options.get("dtype", first.dtype), lambda: operator(read(), **options))
        return operator(*map(values_of, arguments), **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        values = self.read().clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # torch's own would keep `read`, or refuse a plain tensor.
        torch.utils.swap_tensors(self, nn.Parameter(values, self.requires_grad))


def values_of(tensor: Any) -> Any:
    if isinstance(tensor, list):
        return list(map(values_of, tensor))
    return tensor.read() if isinstance(tensor, Deferred) else tensor


def without_weights(model: Any) -> Any:
    """A copy on the meta device."""
    kept = {id(item): item for item in [model.config, *model.buffers()]}
    return copy.deepcopy(model, kept | {id(weight): nn.Parameter(weight.to("meta")) for weight in model.parameters()})


def deferring(own: Any) -> Any:
    """A model's class, for `from_pretrained` alone. The model that this gives is of the class itself."""

    class Deferring(own):
        # Only here are the converters complete, with those of a quantized source.
        @classmethod
        def _load_pretrained_model(cls, model: Any, tensors: Any, files: Any, settings: Any) -> Any:
            plain = transformers.core_model_loading.WeightConverter
            model.__class__ = own
            ours, converters = _converter_for(model), [each for each in settings.weight_mapping if type(each) is plain]
            for converter in converters:
                converter.__class__ = ours
            report = super()._load_pretrained_model(model, tensors, files, settings)
            # The model keeps them, to reverse them when it is saved.
            for converter in converters:
                converter.__class__ = plain
            return report

    # transformers looks up conversions by a class's name, and features in its file.
    return type(own.__name__, (Deferring,), {"__module__": own.__module__})


def _converter_for(model: Any) -> type:
    """Of like conversions the first is tried at once, which finds a faulty source, and the others' shape and type."""
    plain: Any = transformers.core_model_loading.WeightConverter
    results: dict[str, tuple[torch.Size, torch.dtype]] = {}
    # A converter looks its weight up, which by then may have an adapter around it.
    structure = without_weights(model)

    class Converter(plain):
        __slots__ = ()

        def convert(self, name: str, *, model: Any, **options: Any) -> dict[str, torch.Tensor]:
            path, _, attribute = name.rpartition(".")
            target = getattr(owner := model.get_submodule(path), attribute, None)
            # Their rows are read or written before they are sent.
            is_table = isinstance(owner, nn.Embedding) or owner is model.get_output_embeddings()
            if is_table or not isinstance(target, nn.Parameter) or target.ndim < 2:
                return super().convert(name, model=model, **options)
            # They are mapped from the files.
            parts = self.materialize_tensors()

            def converted() -> dict[str, Any]:
                self.collected_tensors.update({key: list(each) for key, each in parts.items()})
                return plain.convert(self, name, model=structure, **options)

            sizes = {key: [(part.shape, part.dtype) for part in each] for key, each in parts.items()}
            if (likeness := str([sizes, self.target_patterns, target.shape, target.dtype])) not in results:
                if list(first := converted()) != [name] or not torch.is_tensor(first[name]):
                    return first
                results[likeness] = first[name].shape, first[name].dtype
            return {name: Deferred.of(*results[likeness], lambda: converted()[name].detach())}

    return Converter
