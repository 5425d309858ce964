"""Reads the code that built a model, for writes to its tensors that leave no trace on the meta device.

A write through `.data` raises no version, and some of torch's initialisers return at once for a meta tensor.
"""

import dis
import functools
import gc
import inspect
import sys
import sysconfig
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, cast

from torch import Tensor, nn

from layerwise.graph.capture.guards.objects import contents
from layerwise.graph.capture.guards.origins import is_users
from layerwise.graph.capture.guards.places import ABSENT
from layerwise.runtime.weights.initialisers import METHODS, method, walks_itself

TRUSTED = ("torch", "transformers", "layerwise")  # their constructors leave all values to their initialiser methods
SKIP_META = {"trunc_normal_", "trunc_normal_tf_", "orthogonal_", "dirac_", "sparse_"}
KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_"}
HOLDERS = (list, tuple, set, dict, functools.partial, MethodType, SimpleNamespace, staticmethod, classmethod)
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
MOST_OBJECTS = 100_000
LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass
class Findings:
    """The first two say what was found and where."""

    traceless: str | None = None
    write: str | None = None  # of any kind
    assigned: set[tuple[str, str]] = field(default_factory=set)  # `x.head.weight = ...` gives ("head", "weight")
    calls: list[str] = field(default_factory=list)  # of initialiser methods


def in_constructor(part: nn.Module, tensor_names: Collection[str]) -> Findings:
    """In each `__init__` of its class and in what those call by name, short of the initialisers that are run again."""
    scan = _Scan(tensor_names, part)
    for kind in type(part).__mro__:
        scan.function(vars(kind).get("__init__"))
    scan.held_by([value for name, value in vars(part).items() if name not in OF_EVERY_MODULE])
    return scan.found


def in_callers(module: nn.Module, tensor_names: Collection[str]) -> Findings:
    """In what the user's functions that hold `module` have run so far, and in their helpers."""
    scan, frame = _Scan(tensor_names, None), inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if scan.follows(frame.f_globals, frame.f_code) and any(v is module for v in frame.f_locals.values()):
            scan.code(frame.f_code, {**frame.f_globals, **frame.f_locals}, frame.f_lasti)
    return scan.found


def _is_write(name: str) -> bool:
    in_place = name.endswith("_") and not name.startswith("_") and name not in KEEP_VALUES
    return in_place and (hasattr(Tensor, name) or hasattr(nn.init, name))


class _Scan:
    def __init__(self, tensor_names: Collection[str], part: nn.Module | None) -> None:
        self.tensor_names, self.part = tensor_names, part
        self.found, self.seen = Findings(), set[CodeType]()
        self.met: dict[int, object] = {}
        self.named = {"__init__", "__call__"}  # a helper's other methods count only once some code names them
        self.unnamed: dict[str, list[object]] = {}

    def follows(self, scope: Mapping[str, Any], code: CodeType) -> bool:
        trusted = str(scope.get("__name__")).partition(".")[0] in TRUSTED
        return not trusted and (self.part is not None or not code.co_filename.startswith(LIBRARIES))

    def function(self, function: object) -> None:
        if type(function) not in (FunctionType, staticmethod, classmethod):
            return
        inner = inspect.unwrap(cast(FunctionType, function))
        if type(inner) is not FunctionType or inner.__code__ in self.seen:
            return
        if self.follows(inner.__globals__, inner.__code__):
            cells = zip(inner.__code__.co_freevars, map(contents, inner.__closure__ or ()), strict=True)
            self.code(inner.__code__, inner.__globals__ | {name: value for name, value in cells if value is not ABSENT})

    def held_by(self, items: list[object]) -> None:
        """The user's functions in containers, partials and helper objects, which may have run as callbacks."""
        while items and len(self.met) < MOST_OBJECTS:
            item = items.pop()
            kind = type(item)
            if id(item) in self.met or issubclass(kind, (Tensor, nn.Module, ModuleType, str, int, float, type(None))):
                continue
            self.met[id(item)] = item
            if kind is FunctionType:
                self.function(item if is_users(cast(FunctionType, item).__code__.co_filename) else None)
            elif issubclass(kind, type):
                for name, member in () if issubclass(cast(type, item), nn.Module) else vars(item).items():
                    (items if name in self.named else self.unnamed.setdefault(name, [])).append(member)
            elif issubclass(kind, HOLDERS) or is_users(
                getattr(sys.modules.get(kind.__module__), "__file__", "") or "<frozen "
            ):
                items += gc.get_referents(item)

    def code(self, code: CodeType, scope: Mapping[str, Any], end: int | None = None) -> None:
        self.seen.add(code)
        steps = [
            s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG" and (end is None or s.offset < end)
        ]
        self.named.update(names := set(map(_name, steps)))
        self.held_by([member for name in names for member in self.unnamed.pop(name, ())])
        writes = {_line(s) for s in steps if s.opname == "STORE_SUBSCR" or (_loads(s) and _is_write(_name(s)))}
        for before, step, after in zip(steps[-1:] + steps[:-1], steps, steps[1:] + steps[:1], strict=True):
            name, where = _name(step), f"({Path(code.co_filename).name}, line {_line(step)})"
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if isinstance(step.argval, CodeType):  # in a script, a function counts only once it is named
                if end is None or step.argval.co_name.startswith("<"):
                    self.code(step.argval, scope)
            elif name == "data" and "_ATTR" in step.opname and _name(before) != "self":
                of_tensor = _name(before) in self.tensor_names
                of_variable = before.opname not in ("LOAD_ATTR", "LOAD_CONST")  # as in a loop over the parameters
                stored = step.opname == "STORE_ATTR" or _line(step) in writes
                if (of_tensor or of_variable) and (stored or (of_tensor and writes and self.part is not None)):
                    self._note(f"writes through `.data` {where}", traceless=True)
            elif step.opname == "STORE_ATTR" and name in self.tensor_names and _name(before) != "self":
                self.found.assigned.add((_name(before), name))
            elif _loads(step) and (name in SKIP_META or _is_write(name)):
                self._note(f"calls `{name}` {where}", traceless=name in SKIP_META)
            elif is_attribute and name in METHODS and self.part is not None and self._is_replayed(name):
                self.found.calls.append(name)
                if "CALL" not in after.opname and name != "_init_weights" and self._takes_numbers(name):
                    self._note(f"passes arguments to `{name}` {where}", traceless=True)
            elif is_attribute and _name(before) == "self" and self.part is not None:
                self.function(inspect.getattr_static(type(self.part), name, None))
            elif is_attribute and type(owner := scope.get(_name(before))) is ModuleType:
                self.function(vars(owner).get(name))
            elif _loads(step) and not is_attribute:
                self.function(scope.get(name))
                self.held_by([scope.get(name)])

    def _note(self, what: str, traceless: bool) -> None:
        self.found.write = self.found.write or what
        self.found.traceless = self.found.traceless or (what if traceless else None)

    def _is_replayed(self, name: str) -> bool:
        assert self.part is not None
        if name != "_init_weights":
            return method(self.part, name) is not None
        return method(self.part, name, self.part) is not None and walks_itself(self.part)

    def _takes_numbers(self, name: str) -> bool:
        """Flags and modes change which tensors are written, which their versions show. A scale does not."""
        defaults = (p.default for p in inspect.signature(getattr(self.part, name)).parameters.values())
        return any(default is None or type(default) in (int, float) for default in defaults)


def _name(step: dis.Instruction) -> str:
    value = step.argval[-1] if "LOAD_FAST" in step.opname and isinstance(step.argval, tuple) else step.argval
    return value if isinstance(value, str) and step.opname != "LOAD_CONST" else ""


def _loads(step: dis.Instruction) -> bool:
    return step.opname.startswith("LOAD_") and bool(_name(step))


def _line(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None
