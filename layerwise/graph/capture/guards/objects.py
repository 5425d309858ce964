"""Reads and writes Python objects through their C types, since their own methods may refuse, count or compute."""

import contextlib
import functools
import gc
import operator
import pickle
import random
import threading
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from layerwise.graph.capture.guards.bytecode import names_in
from layerwise.graph.capture.guards.origins import native_base
from layerwise.graph.capture.guards.places import ABSENT

CACHED: Any = type(functools.cache(len))
BOUND = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)


def member_of(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def has_method(item: Any, name: str) -> bool:
    return member_of(type(item), name) is not ABSENT


def has_own(kind: type, name: str) -> bool:
    """Whether that method is written in Python."""
    return type(member_of(kind, name)) is types.FunctionType


def is_descriptor(item: Any) -> bool:
    return has_own(type(item), "__get__") or issubclass(type(item), property | staticmethod | classmethod)


def is_buffer(item: Any) -> bool:
    try:
        memoryview(item).release()
    except (TypeError, ValueError):
        return False
    return True


def table_of(item: Any) -> dict[str, Any] | None:
    kind = type(item)
    if not (kind.__dictoffset__ or issubclass(kind, threading.local)) or issubclass(kind, type):
        return None
    table = native_base(kind).__getattribute__(item, "__dict__")  # type: ignore[call-arg]
    return table if issubclass(type(table), dict) else None


def referent(item: Any) -> Any:
    """What a weak proxy stands for, and anything else as it is."""
    if type(item) not in weakref.ProxyTypes:
        return item
    try:
        return item.__repr__.__self__
    except ReferenceError:
        return ABSENT


def held_by(item: Any) -> list[Any]:
    """What a weak reference or a bound method leads to."""
    if type(item) in weakref.ProxyTypes:
        return [referent(item)]
    if issubclass(type(item), weakref.ref):
        return [weakref.ref.__call__(item)]
    if type(item) is types.BuiltinFunctionType and (item.__module__ or type(item.__self__) is types.ModuleType):
        return [None]  # it is no method
    if type(item) in BOUND:
        return [item.__self__, getattr(item, "__func__", None)]
    return []


def spelled_by(item: Any) -> frozenset[str]:
    """The attributes that an `attrgetter`, or a `partial` of `getattr`, may read."""
    getter = issubclass(type(item), operator.attrgetter | operator.methodcaller)
    spelled = item.__reduce__()[1] if getter else item.args if issubclass(type(item), functools.partial) else ()
    return frozenset(names_in(spelled))


def cached_by(function: Any) -> tuple[list[Any], list[Any]]:
    """The keys and the results in a `functools.cache` or `lru_cache`."""
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    table = [each for each in held if type(each) is dict][-1]  # results come before it
    if function.cache_parameters()["maxsize"] is None:
        return list(table), list(table.values())
    others = {id(table), id(function.__wrapped__), *map(id, table)}
    return list(table), [each for each in held if id(each) not in others]


class StillCached:
    """Whether a cache still has all that it has now. It may gain more."""

    def __init__(self, function: Any) -> None:
        self.function, self.held = function, {id(each): each for part in cached_by(function) for each in part}

    def __call__(self) -> bool:
        return self.held.keys() <= {id(each) for part in cached_by(self.function) for each in part}


class Items:
    """A live view of a list, set or deque of a subclass."""

    def __init__(self, container: Any) -> None:
        self.container, self.base = container, native_base(type(container))

    def __iter__(self) -> Iterator[Any]:
        return self.base.__iter__(self.container)  # type: ignore[attr-defined, no-any-return]

    def __len__(self) -> int:
        return self.base.__len__(self.container)  # type: ignore[attr-defined, no-any-return]


def items_of(container: Any) -> tuple[Any, ...]:
    """Of a dict, its keys and then its values."""
    base = native_base(type(container))
    return (*base.keys(container), *base.values(container)) if issubclass(base, dict) else (*Items(container),)


def refill(container: Any, items: tuple[Any, ...]) -> None:
    base: Any = native_base(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def item_at(items: list[Any], index: int) -> Any:
    try:
        return list.__getitem__(items, index)
    except IndexError:
        return ABSENT


def put_in_dict(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    base: Any = native_base(type(table))
    base.pop(table, key, None) if value is ABSENT else base.__setitem__(table, key, value)


def put_in_class(kind: type, name: str, value: Any) -> None:
    type.__delattr__(kind, name) if value is ABSENT else type.__setattr__(kind, name, value)


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def put_in_cell(cell: types.CellType, value: Any) -> None:
    delattr(cell, "cell_contents") if value is ABSENT else setattr(cell, "cell_contents", value)


def through(descriptor: Any, item: Any) -> Any:
    try:
        return descriptor.__get__(item, type(item))
    except AttributeError:
        return ABSENT


def put_through(descriptor: Any, item: Any, value: Any) -> None:
    with contextlib.suppress(AttributeError):  # it is derived from something else
        descriptor.__delete__(item) if value is ABSENT else descriptor.__set__(item, value)


def form_of(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.requires_grad


def array_of(item: Any) -> Any:
    return np.asarray(item if issubclass(type(item), np.ndarray) else memoryview(item).cast("B"))


def bytes_of(item: Any) -> Hashable:
    array = array_of(item)
    return array.shape, array.dtype, array.tobytes()


def put_bytes(item: Any, state: tuple[Any, Any, bytes]) -> None:
    shape, dtype, data = state
    if (array := array_of(item)).shape == shape and not dtype.hasobject:
        array[...] = np.frombuffer(data, dtype).reshape(shape)
    elif array.ndim == 1 and hasattr(item, "__delitem__") and not issubclass(type(item), np.ndarray):
        del array  # it has grown, and cannot shrink while it is viewed
        del item[:]
        item.frombytes(data) if hasattr(item, "frombytes") else item.extend(data)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_new = isinstance(generator, np.random.Generator)
    return pickle.dumps(generator.bit_generator.state if is_new else generator.get_state(legacy=False))


def put_state(generator: Any, data: bytes) -> None:
    state = pickle.loads(data)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
