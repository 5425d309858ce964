"""Follows what a frame can read through the real objects, and notes the places that outlive the call.

An object is *lasting* if it was found in the model, a module, a class or another lasting object. Any other was made
by the call: it needs no guard, but it is looked into, since it may hold lasting ones.

A path is followed step by step, so `args.temperature` does not make `args.step` a setting. What stands at its end is
*used*: all of a container's items count, and of an object the attributes that the frame names anywhere else.
"""

import contextvars
import gc
import io
import operator
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from layerwise import _torch
from layerwise.graph.capture.guards import objects
from layerwise.graph.capture.guards.bytecode import Access
from layerwise.graph.capture.guards.hooks import HookCall
from layerwise.graph.capture.guards.objects import CACHED, has_own, held_by, is_descriptor, referent, table_of
from layerwise.graph.capture.guards.origins import hides_state, is_mutable, native_base
from layerwise.graph.capture.guards.places import ABSENT, ATOMS, Place, summary
from layerwise.units import format_bytes

LARGEST_ARRAY_BYTES = 2**26  # it is compared on every call
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
CONTAINERS = (dict, list, deque, set)
FUNCTION_LIKE = (types.FunctionType, staticmethod, classmethod, property, CACHED)
BY_NAME = (partial, operator.attrgetter, operator.methodcaller)
TENSOR_FACTS = {"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "grad", "__dict__", "__class__"}
SKIPPED = ATOMS | {
    *_torch.SYMBOLIC,
    torch.SymBool,
    _torch.FakeTensor,
    types.CodeType,
    types.FrameType,
    types.TracebackType,
}

COMPUTED: Any = object()  # Python code gives the attribute, and is observed in its turn
WHOLE: Any = object()  # C code gives it, and may read anything of the object
Names = frozenset[str]


class UnguardableError(BaseException):
    """Ends the observed call. It is no `Exception`, so that the model's own handlers let it pass."""


class Reach:
    def __init__(self, running: Callable[[], str] = str) -> None:
        self.running = running  # the path of the module that runs now
        self.places: dict[tuple[int, Hashable], Place] = {}
        self.lasting: dict[int, tuple[Any, str]] = {}
        self.functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self.methods: dict[types.CodeType, list[tuple[type, str]]] = {}
        self.native_calls: list[Any] = []  # C functions that C code may call, unseen
        self.caches: dict[int, Any] = {}  # functions under `functools.cache`
        self.code: types.CodeType | None = None  # that is being read
        self.hook: HookCall | None = None  # the one that runs now
        self._used: set[tuple[int, Names, HookCall | None]] = set()
        for generator in (random.random.__self__, np.random.rand.__self__):  # type: ignore[attr-defined]
            self.keep(generator, "random numbers")
            self._generator(generator)

    def name_of(self, item: Any) -> str:
        return self.lasting[id(item)][1] if id(item) in self.lasting else f"a {type(item).__name__}"

    def keep(self, item: Any, name: str) -> None:
        """Marks `item` as lasting, with what it hands to other code without a visible read."""
        stack = [item]
        while stack:
            item = stack.pop()
            kind = type(item)
            if kind in SKIPPED or item is ABSENT or id(item) in self.lasting:
                continue
            own = item.__name__ if issubclass(kind, type) else name
            self.lasting[id(item)] = item, own
            stack.append(kind)
            if kind is types.FunctionType:
                self.functions.setdefault(item.__code__, []).append(item)
                stack += [*(item.__closure__ or ()), item.__defaults__, *(item.__kwdefaults__ or {}).values()]
            elif issubclass(kind, type):
                stack += [*item.__mro__, *gc.get_referents(vars(item))]
                for key, member in vars(item).items() if is_mutable(item) else ():
                    if type(member) is types.FunctionType:
                        self.methods.setdefault(member.__code__, []).append((item, key))
                    if issubclass(type(member), FUNCTION_LIKE) or is_descriptor(member):
                        stack.append(member)
            elif kind is types.CellType or issubclass(kind, (tuple, frozenset, *FUNCTION_LIKE, *BY_NAME)):
                stack += gc.get_referents(item)
            else:
                stack += held_by(item)

    def note(self, owner: Any, key: Hashable, get: Callable[[], Any], put: Any = None, **kinds: Any) -> Any:
        """What the place holds now. It is remembered if its owner is lasting."""
        value = get()
        if id(owner) in self.lasting and (id(owner), key) not in self.places:
            name = self.name_of(owner)
            name = f"{name}.{key}".lstrip(".") if type(key) is str else f"{name}[{key[0]!r}]" if key else name  # type: ignore[index]
            self.places[id(owner), key] = Place(name, self.running(), get, put, first=value, code=self.code, **kinds)
            if not kinds.get("measured"):
                self.keep(value, name)
                if id(value) in self.lasting and not issubclass(type(value), type | torch.nn.Module):
                    self.lasting[id(value)] = value, name  # as the code calls it
        if self.hook is not None and id(owner) in self.lasting:
            self.hook.touched.setdefault((id(owner), key), value)
        return value

    def measure(self, owner: Any, name: str, get: Callable[[], Hashable], put: Any = None, **kinds: Any) -> None:
        if issubclass(type(owner), type) or id(owner) in self.lasting:
            if (key := (id(owner), (None, name))) not in self.places:
                self.places[key] = Place(name, self.running(), get, put, True, first=get(), **kinds)
            self.places[key].code = self.places[key].code or self.code
            if self.hook is not None:
                self.hook.touched.setdefault(key, get())

    def entry(self, owner: Any, table: Any, key: Any, label: Hashable) -> Any:
        if type(table) in (dict, types.MappingProxyType) and (id(owner), label) in self.places and not self.hook:
            return table.get(key, ABSENT)
        put = partial(objects.put_in_dict, table, key)
        if type(table) is types.MappingProxyType:  # a class's, which only the class may write to
            (table,), put = gc.get_referents(table), partial(objects.put_in_class, owner, key)
        return self.note(owner, label, partial(dict.get, table, key, ABSENT), put, table=table)

    def variable(self, table: dict[str, Any], name: str) -> Any:
        self.keep(table, "")
        return self.entry(table, table, name, name)

    def cells(self, code: types.CodeType, values: dict[str, Any]) -> None:
        """Of whichever lasting function runs `code` with these free variables."""
        for function in self.functions.get(code, ()):
            pairs = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
            if all(objects.contents(cell) is values.get(name, ABSENT) for name, cell in pairs):
                for name, cell in pairs:
                    self.lasting[id(cell)] = cell, name
                    self.note(cell, (), partial(objects.contents, cell), partial(objects.put_in_cell, cell))

    def follow(self, item: Any, steps: Sequence[Access]) -> tuple[list[Any], set[str]]:
        """What stands at the end of a path, and the attributes to read of anything else where it cannot be followed."""
        ends, loose = list[Any](), set[str]()
        for index, (kind, key) in enumerate(steps):
            if type(item) in SKIPPED or item is ABSENT:
                break
            item = referent(item)
            found = self.attribute(item, key) if kind == "attribute" else self._item(item, kind, key)
            if found is WHOLE or found is COMPUTED or has_own(type(item), "__getattribute__"):
                loose.update(step.key for step in steps[index + (found is not WHOLE) :] if step.kind == "attribute")
            if found is WHOLE:
                ends.append(item)
            item = ABSENT if found is WHOLE or found is COMPUTED else found
        return [*ends, item], loose

    def _item(self, item: Any, kind: str, key: Any) -> Any:
        if has_own(type(item), "__len__" if kind == "length" else "__getitem__"):
            return COMPUTED
        base = native_base(type(item))
        if kind == "length" and issubclass(base, (*CONTAINERS, np.ndarray)):
            self.measure(item, f"len({self.name_of(item)})", partial(base.__len__, item))
            return ABSENT
        if kind == "item" and issubclass(base, dict) and type(key) in ATOMS and dict.__contains__(item, key):
            return self.entry(item, item, key, (key,))
        if kind == "item" and base is list and type(key) is int:
            return self.note(item, (key,), partial(objects.item_at, item, key))
        return WHOLE

    def attribute(self, item: Any, name: str, if_present: bool = False) -> Any:
        """Looks it up as Python would, but runs none of the object's own code."""
        kind, is_class = type(item), issubclass(type(item), type)
        table = None if is_class else table_of(item)
        tables = [(base, vars(base)) for base in item.__mro__] if is_class else [(item, table)] * (table is not None)
        classes = [(base, vars(base)) for base in kind.__mro__]
        registered = [table.get(key, ()) for key in _torch.MEMBERS] if table else []
        registered = registered if issubclass(kind, torch.nn.Module) else []
        if if_present and not any(name in each for each in (*(t for _, t in (*tables, *classes)), *registered)):
            return ABSENT
        self.keep(item if is_class or issubclass(kind, types.ModuleType) else kind, name)
        if is_mutable(kind):
            self.note(item, "__class__", partial(type, item))
        if table is not None and id(item) in self.lasting and id(table) not in self.lasting:
            self._own_table(item, table)
        inherited = self._look_up(classes, name)
        if inherited is not ABSENT and objects.has_method(inherited, "__set__"):
            return self._described(item, name, inherited)
        if (own := self._look_up(tables, name)) is not ABSENT:
            return COMPUTED if is_class and is_descriptor(own) else own
        if inherited is not ABSENT:
            if type(inherited) is types.FunctionType or is_descriptor(inherited):
                return COMPUTED
            if objects.has_method(inherited, "__get__"):  # a method in C, or one under `functools.cache`
                return types.MethodType(inherited, item) if callable(inherited) else WHOLE
            return inherited
        return next((each[name] for each in registered if name in each), COMPUTED)

    def _own_table(self, item: Any, table: dict[str, Any]) -> None:
        """Whatever way the call writes to it, that is seen."""
        self.lasting[id(table)] = table, self.name_of(item)
        if not issubclass(type(item), torch.nn.Module | types.ModuleType):  # a thread-local's, for one, may be another
            self.note(item, "__dict__", partial(table_of, item))
        if not issubclass(type(item), types.ModuleType):
            get, put = partial(objects.items_of, table), partial(objects.refill, table)
            self.places[id(table), None] = Place(self.name_of(item), self.running(), get, put, False, (), False, get())

    def _look_up(self, tables: list[tuple[Any, Any]], name: str) -> Any:
        """Those after the first count too, since `super` reads them."""
        found = [
            table.get(name, ABSENT)
            if issubclass(type(owner), type) and not is_mutable(owner)
            else self.entry(owner, table, name, name)
            for owner, table in tables
        ]
        return next((value for value in found if value is not ABSENT), ABSENT)

    def _described(self, item: Any, name: str, descriptor: Any) -> Any:
        if issubclass(type(descriptor), property):
            return COMPUTED if type(descriptor.fget) is types.FunctionType else self._native_property(item, descriptor)
        if has_own(type(descriptor), "__get__"):
            return COMPUTED
        if issubclass(type(item), torch.Tensor) and name not in TENSOR_FACTS:
            return WHOLE
        get = partial(objects.through, descriptor, item)
        value = get()
        if issubclass(type(item), type) and (name == "__dict__" or not is_mutable(item)):
            return value
        if summary(value) != summary(get()):  # made anew each time, as an array's `T` is
            return WHOLE
        return self.note(item, name, get, partial(objects.put_through, descriptor, item))

    def _native_property(self, item: Any, descriptor: property) -> Any:
        self.use([item], objects.spelled_by(descriptor.fget))
        return WHOLE

    def use(self, items: Iterable[Any], names: Names) -> None:
        """Notes all that code can read of `items`, if it names no attributes but `names`."""
        start = list(items)
        stack, seen = start.copy(), dict[int, Any]()
        while stack:
            item = referent(stack.pop())
            key = id(item), names, self.hook
            if type(item) in SKIPPED or item is ABSENT or id(item) in seen or key in self._used:
                continue
            if type(item).__module__ == "logging":  # the observer asks a log itself what it lets through
                continue
            seen[id(item)] = item
            if id(item) in self.lasting:
                self._used.add(key)
            if issubclass(type(item), BY_NAME) and not (more := objects.spelled_by(item)) <= names:
                self.use(start, names | more)
            stack += self._inside(item, names)
            if native_base(type(item)) is not type(item) or table_of(item) is not None or issubclass(type(item), type):
                found = {name: self.attribute(item, name, if_present=True) for name in names}
                if "__dict__" in names and issubclass(type(item), type | types.FunctionType):
                    # From one such table to the next, the walk would reach every module that is loaded.
                    table = found.pop("__dict__")
                    self.use([table] * (table is not WHOLE and table is not COMPUTED), names - {"__dict__"})
                stack += [each for each in found.values() if each is not WHOLE and each is not COMPUTED]

    def _inside(self, item: Any, names: Names) -> Iterable[Any]:
        """Notes the state that C code keeps in `item`, and returns the objects there."""
        kind, lasting = type(item), id(item) in self.lasting
        base = native_base(kind)
        if base is object or issubclass(kind, type | types.ModuleType | types.FunctionType | threading.local):
            return ()
        if item is sys.modules:  # it grows with every import
            wanted = {name for name in names if not name.startswith("__")}
            return [each for each in list(item.values()) if not wanted.isdisjoint(table_of(each) or ())]
        if issubclass(base, CONTAINERS):
            return self.items(item)
        if issubclass(kind, torch.Tensor):
            if lasting and not item.is_nested and not torch.nn.parameter.is_lazy(item):
                self.measure(item, self.name_of(item), partial(objects.form_of, item))
            return ()
        if kind is contextvars.ContextVar:
            return [self.note(item, (), partial(item.get, ABSENT))]
        if issubclass(kind, GENERATORS):
            return self._generator(item)
        if kind is CACHED:
            return self._cache(item)
        if issubclass(kind, partial) and type(item.func) is types.BuiltinFunctionType:
            self.native_calls.append(item.func)
        if kind is types.MethodType and type(item.__func__) is types.FunctionType:
            return ()
        if not lasting:
            return held_by(item) or (() if kind is types.GeneratorType else gc.get_referents(item))
        return self._native(item, base)

    def _native(self, item: Any, base: type) -> Iterable[Any]:
        name = self.name_of(item)
        if issubclass(base, np.ndarray) or (objects.is_buffer(item) and not issubclass(base, bytes | np.generic)):
            array = objects.array_of(item)
            if array.nbytes > LARGEST_ARRAY_BYTES:
                raise UnguardableError(f"it uses '{name}', an array of over {format_bytes(LARGEST_ARRAY_BYTES)}")
            self.measure(item, name, partial(objects.bytes_of, item), partial(objects.put_bytes, item))
            inner = list(array.flat) if array.dtype == object else []
        elif issubclass(base, io.IOBase) and not item.readable():
            return ()  # a write is seen when it happens
        elif hides_state(item):
            raise UnguardableError(f"it uses '{name}', a {type(item).__name__} whose state cannot be guarded")
        else:
            inner = held_by(item) or [each for each in gc.get_referents(item) if each is not table_of(item)]
        for each in inner:
            self.keep(each, name)
        return inner

    def items(self, container: Any) -> tuple[Any, ...]:
        base = native_base(type(container))
        views: list[Any] = [container if type(container) is base else objects.Items(container)]
        if issubclass(base, dict):
            views = [container if type(container) is base else base.keys(container), base.values(container)]
        get, put = partial(objects.items_of, container), partial(objects.refill, container)
        return self.note(container, (), get, put, views=views, table=container if base is dict else None)  # type: ignore[no-any-return]

    def _generator(self, generator: Any) -> tuple[()]:
        if not isinstance(generator, random.SystemRandom):  # its reads of the system are seen
            name = f"{self.name_of(generator)}, a generator of random numbers from Python or NumPy"
            name = name.removeprefix("random numbers, ")
            get, put = partial(objects.state_of, generator), partial(objects.put_state, generator)
            self.measure(generator, name, get, put, guarded=False)
        return ()

    def _cache(self, function: Any) -> list[Any]:
        """A function under `functools.cache` gives what it holds without running, until someone clears it."""
        _, held = objects.cached_by(function)
        for each in held:
            self.keep(each, self.name_of(function))
        if id(function) in self.lasting:
            self.caches[id(function)] = function
        return held
