"""A module's hook is traced through only if all its effects stay inside the call. Any other must see real tensors.

A hook is held to more than `forward` is: it may not change a thing even once, warn, or use torch beyond its tensors.
"""

import functools
import traceback
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.module_tracker import ModuleTracker

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph.capture.guards.objects import member_of
from layerwise.graph.capture.guards.origins import Origin, origin_of

# The parts of torch that do more than compute: they time, wait, save, log or send.
TORCH_WITH_EFFECTS = (
    "accelerator/", "autograd/profiler", "cuda/", "distributed/", "monitor/", "profiler/", "serialization.py",
    "utils/tensorboard/",
)  # fmt: skip
C_CALLS_WITH_EFFECTS = {"warn", "warn_explicit", "_assert_async"}


@dataclass(eq=False)
class HookCall:
    path: str  # of its module
    code: CodeType
    frame: FrameType | None = None  # while it runs
    touched: dict[tuple[int, Hashable], Any] = field(default_factory=dict)  # places, with what they held before it

    def refusal(self, cause: str) -> str:
        return refusal(self.path, cause, self.code)


def refusal(path: str, cause: str, code: CodeType | None = None) -> str:
    where = f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""
    return f"{f'module {path!r}' if path else 'the model'} has a hook{where}, which must see every call: {cause}"


def global_hooks() -> tuple[object, ...]:
    """Those on every module, except `FlopCounterMode`'s: it is there to see what really runs."""
    hooks = _torch.global_hooks()
    return tuple(hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), ModuleTracker))


def refuse_unseen(model: nn.Module, inside: str | None = None) -> None:
    """Before the call: the hooks whose effects the observer would not see. Those of a part at `inside` run outside."""
    if global_hooks():
        raise CaptureError("every module has a hook, which must see every call")
    for path, module in model.named_modules(prefix=inside or ""):
        forward, backward = ([], []) if path == inside else _torch.hooks_of(module)
        if backward:
            raise CaptureError(refusal(path, "it runs in backward", code_of(backward[0])))
        for code in map(code_of, forward):
            if code is None or origin_of(code.co_filename) is not Origin.READ:
                raise CaptureError(refusal(path, "what it does cannot be observed", code))


def code_of(hook: Any) -> CodeType | None:
    """What a call of it runs first, if that is written in Python."""
    if isinstance(hook, functools.partial | MethodType):
        return code_of(hook.func if isinstance(hook, functools.partial) else hook.__func__)
    function = hook if isinstance(hook, FunctionType) else member_of(type(hook), "__call__")
    return function.__code__ if isinstance(function, FunctionType) else None


def has_effects(code: CodeType) -> bool:
    return code.co_filename.startswith(tuple(_torch.FOLDER + part for part in TORCH_WITH_EFFECTS))


def raised_in(error: BaseException, modules: Iterable[tuple[str, nn.Module]]) -> HookCall | None:
    """The hook that `error`, or its cause, came out of."""
    paths, errors = {module: path for path, module in modules}, (error, error.__cause__ or error)
    for frame, _ in (step for each in errors for step in traceback.walk_tb(each.__traceback__)):
        if (module := _torch.hook_owner(frame)) is not None:
            return HookCall(paths.get(module, ""), frame.f_code)
    return None
