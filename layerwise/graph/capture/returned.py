"""Takes apart what a call returns, so that `trees.unflatten` can build it again for every later call.

An object that the call made, such as a cache of keys and values, is built anew without running any of its code. One
that was there before, such as a config, is returned itself. What the call returns twice is the same object twice.
"""

import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from layerwise.errors import CaptureError
from layerwise.graph import trees
from layerwise.graph.capture.guards import objects
from layerwise.graph.capture.guards.origins import is_mutable, native_base
from layerwise.graph.capture.guards.places import ABSENT, ATOMS

# The C types whose whole state is their items and attributes.
REBUILT = (object, types.SimpleNamespace, dict, OrderedDict, defaultdict, list, deque, set)


class Dismantler:
    def __init__(self, lasting: Container[int], arguments: Sequence[Any]) -> None:
        self.lasting = lasting  # the ids of the objects that were there before the call
        self.tensors: list[Tensor] = []
        # Numbered as `unflatten` will come to them. It starts with the caller's own objects.
        self._seen = {id(item): (number, item) for number, item in enumerate(arguments)}

    def __call__(self, item: Any) -> Hashable:
        kind: Any = type(item)
        if id(item) in self._seen:
            return "again", kind, self._seen[id(item)][0]
        if isinstance(item, tuple | frozenset):
            return "sequence", kind, tuple(map(self, item))
        if isinstance(item, trees.PLAIN):
            return trees.flatten(item, [])
        if kind in ATOMS or isinstance(item, np.number | np.bool_):
            return "plain", kind, item
        if isinstance(item, Tensor):
            self._seen[id(item)] = len(self._seen), item
            return trees.flatten(item, self.tensors)
        base = native_base(kind)
        if id(item) in self.lasting or (isinstance(item, type) and not is_mutable(item)):
            return "same", kind, trees.Same(item)
        if base not in REBUILT or objects.has_method(item, "__del__") or (base is deque and item.maxlen is not None):
            raise CaptureError(f"it returns a {kind.__name__}, which cannot be built again")
        self._seen[id(item)] = len(self._seen), item
        return "object", kind, self._state(item, base)

    def _state(self, item: Any, base: type) -> Hashable:
        items = () if base in (object, types.SimpleNamespace) else objects.items_of(item)
        members = (member for kind in type(item).__mro__ for member in vars(kind).values())
        slots = (member for member in members if type(member) is types.MemberDescriptorType)
        values = ((slot, objects.through(slot, item)) for slot in slots if slot.__name__ != "__dict__")
        return (
            base,
            tuple(map(self, items)),
            tuple((name, self(value)) for name, value in (objects.table_of(item) or {}).items()),
            tuple((slot, self(value)) for slot, value in values if value is not ABSENT),
        )
