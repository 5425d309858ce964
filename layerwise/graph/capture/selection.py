"""The option `outputs`: what a training call returns, with `None` for all that the loop does not read."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerwise.errors import LayerwiseError

OutputKeys = Sequence[str | int]


def keys_for_call(model: nn.Module, options: Mapping[str, Any]) -> OutputKeys | None:
    """Evaluation and calls without gradients return everything."""
    return options.get("outputs") if model.training and torch.is_grad_enabled() else None


def selected(output: Any, keys: OutputKeys | None) -> Any:
    """A copy of `output` that keeps its type, its keys and their positions."""
    if keys is None:
        return output
    kind: Any = type(output)
    names = names_in(output)
    kept = {position_of(key, names, output) for key in keys}
    if isinstance(output, list | tuple):
        items = [item if position in kept else None for position, item in enumerate(output)]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    pruned = copy.copy(output)
    for name in (name for position, name in enumerate(names) if position not in kept):
        if isinstance(pruned, MutableMapping):
            pruned[name] = None
        else:
            object.__setattr__(pruned, name, None)
    return pruned


def names_in(output: Any) -> list[Any]:
    if isinstance(output, MutableMapping):
        return list(output)
    if isinstance(output, list | tuple):
        return list(getattr(output, "_fields", range(len(output))))
    if dataclasses.is_dataclass(output):
        return [field.name for field in dataclasses.fields(output)]
    if isinstance(output, Tensor | Mapping) or not hasattr(output, "__dict__"):
        raise LayerwiseError(
            f"`outputs` picks from a dict, tuple or object, but the model returns a {kind_of(output)}. Leave it out."
        )
    return list(vars(output))


def position_of(key: str | int, names: list[Any], output: Any) -> int:
    if key in names:
        return names.index(key)
    if isinstance(key, int) and -len(names) <= key < len(names):
        return key % len(names)
    raise LayerwiseError(
        f"`outputs` names {key!r:.80}, but the {kind_of(output)} that this call returns has "
        f"{', '.join(map(repr, names)) or 'nothing':.300}. Correct `outputs`, or pass what the model needs to make it."
    )


def kind_of(output: Any) -> str:
    return "tensor" if isinstance(output, Tensor) else type(output).__name__
