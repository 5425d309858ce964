"""Takes the tensors out of nested arguments or outputs, and puts others back."""

import dataclasses
import enum
from collections import OrderedDict, UserDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from layerwise import _torch
from layerwise.errors import CaptureError

PLAIN: tuple[type, ...] = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.device,
    range,
)
PLAIN += _torch.SYMBOLIC  # while a call is captured


class Same:
    """An object that a skeleton holds itself, and compares by identity."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def is_simple(kind: Any) -> bool:
    """Whether it is a class, other than a container or a dataclass, whose instances are only their `__dict__`."""
    others = torch.nn.Module, UserDict, *_torch.SYMBOLIC
    if kind.__new__ is not object.__new__ or not kind.__dictoffset__ or issubclass(kind, others):
        return False
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return not (has_slots or dataclasses.is_dataclass(kind) or hasattr(kind, "__del__"))


def flatten(tree: Any, tensors: list[torch.Tensor], met: set[int] | None = None, opens: bool = True) -> Hashable:
    """Appends the tensors of `tree` to `tensors`, and returns the rest. Without `opens`, simple objects stay shut."""
    kind: Any = type(tree)
    met = set() if met is None else met
    if isinstance(tree, torch.Tensor):
        if tree.layout is not torch.strided or tree.is_nested:
            raise CaptureError("it takes or returns a sparse or nested tensor")
        tensors.append(tree)
        return None
    if isinstance(tree, float | complex) and (not tree or tree != tree or kind is complex):
        return "number", kind, repr(complex(tree))  # 0.0 equals -0.0, and NaN does not equal itself
    if isinstance(tree, PLAIN):
        return "plain", kind, tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree)}
        fields = fields if isinstance(tree, dict) else getattr(tree, "__dict__", fields)
        return "fields", kind, tuple((name, flatten(item, tensors, met, opens)) for name, item in fields.items())
    if isinstance(tree, list | tuple):
        return "sequence", kind, tuple(flatten(item, tensors, met, opens) for item in tree)
    if kind in (dict, OrderedDict) or isinstance(tree, UserDict):
        return "mapping", kind, tuple((key, flatten(item, tensors, met, opens)) for key, item in tree.items())
    if isinstance(tree, type):
        return "plain", kind, tree
    if not is_simple(kind):
        raise CaptureError(f"it takes a {kind.__name__}, which is not a tensor or a container of them")
    if not opens:
        return "same", kind, Same(tree)
    if id(tree) in met:
        raise CaptureError(f"it takes the same {kind.__name__} in two places")
    met.add(id(tree))
    return "fields", kind, tuple((name, flatten(item, tensors, met, opens)) for name, item in vars(tree).items())


def moved(tree: Any, replacements: Mapping[int, torch.Tensor]) -> Any:
    """With other tensors, by id, in new containers. As under DDP, any other object stays the caller's own."""
    tensors: list[torch.Tensor] = []
    skeleton = flatten(tree, tensors, opens=False)
    return unflatten(skeleton, (replacements[id(tensor)] for tensor in tensors))


def first_places(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    """For each tensor, where it first comes. A `forward` can tell with `is` that it got one twice."""
    places: dict[int, int] = {}
    return tuple([places.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)])


def unflatten(skeleton: Any, tensors: Iterator[Any], built: list[Any] | None = None) -> Any:
    """The reverse of `flatten`, and of `capture.returned`, whose skeletons refer to what has been `built` so far."""
    built = [] if built is None else built
    if skeleton is None:
        built.append(next(tensors))
        return built[-1]
    form, kind, content = skeleton
    if form == "plain":
        return content
    if form == "same":
        return content.item
    if form == "again":
        return built[content]
    if form == "deferred":
        return kind(content, list(tensors))
    if form == "object":
        return rebuild(kind, content, tensors, built)
    if form == "number":
        return kind(complex(content) if issubclass(kind, complex) else complex(content).real)
    if form == "sequence":
        items = [unflatten(item, tensors, built) for item in content]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    entries = {key: unflatten(item, tensors, built) for key, item in content}
    if form == "mapping":
        return kind(entries)
    if issubclass(kind, dict):  # a Hugging Face output, whose constructor fills the dict
        return kind(**entries)
    instance = kind.__new__(kind)  # `__post_init__` has had its effect already
    for name, item in entries.items():
        object.__setattr__(instance, name, item)
    return instance


def rebuild(kind: type, state: Any, tensors: Iterator[Any], built: list[Any]) -> Any:
    """Through its C type alone, since its own methods have had their effect already."""
    base, items, attributes, slots = state
    built.append(instance := base.__new__(kind))
    if items := [unflatten(item, tensors, built) for item in items]:
        if issubclass(base, dict):  # keys, then values
            for key, value in zip(items, items[len(items) // 2 :], strict=False):
                base.__setitem__(instance, key, value)
        else:
            (base.update if base is set else base.extend)(instance, items)
    if attributes:
        table = base.__getattribute__(instance, "__dict__")
        for name, item in attributes:
            table[name] = unflatten(item, tensors, built)
    for slot, item in slots:
        slot.__set__(instance, unflatten(item, tensors, built))
    return instance
