"""Finds out how much of a call's FLOPs run outside any program. Each module is counted once, the first time it must."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from layerwise import _torch
from layerwise.runtime.module.runner import Runner

MOST_EAGER = 0.1


def message(cause: str) -> str:
    return f"Over a tenth of the model's FLOPs run eagerly, outside its plan, because {cause}."


class Tally(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0.0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.flops += _torch.flops_of(func, args, kwargs or {}, result)
        return result


class EagerShare:
    def __init__(self, planned: float) -> None:
        self.planned = planned
        self._of_modules: dict[str, float] = {}  # without those of the parts and eager modules that they call
        self._of_programs: weakref.WeakKeyDictionary[Runner, float] = weakref.WeakKeyDictionary()
        self._tally: Tally | None = None
        self.begin()

    def begin(self) -> None:
        self.cause: str | None = None  # the first for which a module has run eagerly though the plan did not say so
        self._eager, self._runners = 0.0, list[Runner]()

    def note(self, runner: Runner) -> None:
        self._runners.append(runner)

    @contextlib.contextmanager
    def eagerly(self, path: str, cause: str) -> Iterator[None]:
        self.cause = self.cause or cause
        if path not in self._of_modules:
            outer, self._tally = self._tally, Tally()
            try:
                with self._tally:
                    yield
                self._of_modules[path] = self._tally.flops
            finally:
                self._tally = outer
        else:
            yield
        self._eager += self._of_modules[path]

    def aside(self) -> contextlib.AbstractContextManager[Any]:
        """For a call that is counted by itself."""
        return contextlib.nullcontext() if self._tally is None else _torch.without_mode(self._tally)

    @property
    def is_too_eager(self) -> bool:
        """Of the call since `begin`."""
        if self.cause is None or not self._runners:
            return self.cause is not None
        for runner in set(self._runners).difference(self._of_programs):
            self._of_programs[runner] = sum(layer.rule.flops for layer in runner.program.source.layers)
        total = self._eager + sum(map(self._of_programs.__getitem__, self._runners))
        return total > 0 and self.planned + (1 - self.planned) * self._eager / total > MOST_EAGER
