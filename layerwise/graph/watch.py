"""Watches the Python state of a model, which a captured graph would otherwise freeze."""

import itertools
import operator
import pickle
import random
import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from layerwise.graph.trees import PLAIN
from layerwise.graph.variables import Finder

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
INTERNAL = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules", *HOOKS}
DEPTH = 3  # how far to follow containers and plain objects from a module
LONGEST = 1000  # a longer container is watched by its length only
OPAQUE = (*PLAIN, torch.Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
# Objects of these packages, which a model may point to, change on every step and are not its settings.
BYSTANDERS = ("torch", "lightning", "pytorch_lightning", "logging", "threading", "layerwise", "tqdm")

Container = dict[Any, Any] | list[Any] | deque[Any] | set[Any]
Generator = random.Random | np.random.RandomState | np.random.Generator


def global_hooks() -> list[object]:
    """Those on every module, except `FlopCounterMode`'s: it is there to see what really runs."""
    hooks = (hook for name in HOOKS for hook in getattr(nn.modules.module, f"_global{name}").values())
    return [hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), ModuleTracker)]


def hooked(model: nn.Module) -> str | None:
    """Names a module that has a forward or backward hook."""
    if global_hooks():
        return "every module"
    paths = (path for path, module in model.named_modules() if any(getattr(module, hooks) for hooks in HOOKS))
    return next((f"module '{path}'" if path else "the model" for path in paths), None)


class Watch:
    """A snapshot of the modules' attributes, the variables that their code reads, and what both hold."""

    def __init__(self, model: nn.Module) -> None:
        self.containers: list[tuple[str, Container]] = []
        self.long: list[Container] = []
        self.generators: list[tuple[str, Generator, bytes]] = []
        self._seen: set[int] = set()
        self._global_hooks = global_hooks()
        for path, module in model.named_modules():
            self._add(path, vars(module), DEPTH + 1)
        found = Finder(model)
        for path, item in found.ends:
            self._add(path, item, DEPTH)
        self.variables = [(variable, variable.get()) for variable in found.variables.values()]
        self._getters = [variable.get for variable, _ in self.variables]
        self.copies = [container.copy() for _, container in self.containers]
        self._empty = [c for _, c in self.containers if not c]  # most are, such as the tables of hooks
        self._views: list[Iterable[Any]] = [c.values() if isinstance(c, dict) else c for _, c in self.containers if c]
        self._items = list(self._now())
        self._lengths = [len(container) for container in self.long]

    def _now(self) -> Iterator[Any]:
        """It ends in a mark, which is out of place if anything was added or removed."""
        return itertools.chain(*self._views, map(operator.call, self._getters), (Watch,))

    def _add(self, path: str, item: Any, depth: int) -> None:
        if depth == 0 or isinstance(item, OPAQUE) or id(item) in self._seen:
            return
        self._seen.add(id(item))
        if isinstance(item, Generator):
            self.generators.append((path, item, pickle.dumps(state_of(item))))
            return
        if not isinstance(item, dict | list | deque | set | tuple):
            if hasattr(item, "__dict__") and type(item).__module__.split(".")[0] not in BYSTANDERS:
                self._add(path, vars(item), depth)
            return
        if not isinstance(item, tuple):
            if len(item) > LONGEST:
                self.long.append(item)
                return
            self.containers.append((path, item))
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            if not (isinstance(key, str) and key in INTERNAL):
                self._add(f"{path}.{key}".lstrip("."), inner, depth - 1)

    def unchanged(self) -> bool:
        """Quick enough for every call. It compares identities, so an equal new value counts as a change."""
        same = not any(self._empty) and all(map(operator.is_, self._now(), self._items))
        same = same and self._global_hooks == global_hooks()
        return same and self._lengths == [len(container) for container in self.long]

    def key(self) -> Hashable:
        """Equal for equal states. Objects count by identity, so it holds only while this watch keeps them alive."""
        names = tuple(tuple(map(summary, c)) if isinstance(c, dict) else len(c) for c in self.copies)
        return tuple(map(summary, self._items)), names, tuple(self._lengths), tuple(map(id, self._global_hooks))

    def changes(self) -> list[str]:
        found = ["a long container"] * (self._lengths != [len(container) for container in self.long])
        for (path, now), before in zip(self.containers, self.copies, strict=True):
            if isinstance(now, set):
                found += [path] * (now != before)
                continue
            new, old = (dict(c) if isinstance(c, dict) else dict(enumerate(c)) for c in (now, before))
            keys = (k for k in {**old, **new} if k not in old or k not in new or summary(old[k]) != summary(new[k]))
            found += [f"{path}.{key}".lstrip(".") for key in keys]
        found += [path for path, generator, state in self.generators if pickle.dumps(state_of(generator)) != state]
        return found + [variable.name for variable, old in self.variables if summary(variable.get()) != summary(old)]

    def restore(self) -> None:
        for (_, container), before in zip(self.containers, self.copies, strict=True):
            if isinstance(container, set) and container == before:
                continue  # filled again, it may come in another order
            container.clear()
            if isinstance(container, dict | set):
                container.update(before)
            else:
                container.extend(before)
        for _, generator, state in self.generators:
            set_state(generator, pickle.loads(state))
        for variable, old in self.variables:
            if variable.get() is not old:
                variable.set(old)


def state_of(generator: Generator) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state(False)


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)


def summary(item: Any) -> Hashable:
    if isinstance(item, tuple):
        return tuple(map(summary, item))
    kind: Any = type(item)
    return (kind, item) if isinstance(item, PLAIN) else id(item)
