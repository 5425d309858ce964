"""Lets tensors on the CPU follow CUDA's autocast rules, so that a capture with no GPU has the casts of one.

The rules differ: CUDA's run normalisations, softmax and sums in float32, and the CPU's do so for padding. torch has
both in every build. Each operator's rule is asked what it would do, with stand-ins that only claim to be on a GPU. Fake
CUDA tensors cannot serve instead: convolution and attention ask the driver which kernel to use.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.graph.operators import substituted

STATE = ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_enabled", "set_autocast_dtype")
Cast = tuple[int, torch.dtype]  # of the tensor at that place among a call's


@contextlib.contextmanager
def cuda_rules_on_cpu() -> Iterator[None]:
    """Within it, the CPU's autocast casts as CUDA's does, and a model's own `autocast("cuda")` controls it."""
    cuda, cpu = map(_torch.autocast_operators, ("AutocastCUDA", "AutocastCPU"))
    cpu.discard(torch.ops.aten.mkldnn_rnn_layer.default)  # it stands for cuDNN's recurrent layer, which casts too
    inside, set_enabled, set_dtype = _torch.autocasts_inside, torch.set_autocast_enabled, torch.set_autocast_dtype

    def kernel(op: _torch.OpOverload, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        key = op, torch.get_autocast_dtype("cpu"), _outline([args, list(kwargs.items())], tensors)
        if key not in answers:
            answers[key] = answer(op, args, kwargs)
        casts, call = answers[key]
        with _torch.without_cpu_autocast():
            done = [tensors[place].to(dtype) for place, dtype in casts]  # in the rule's order, which names the layers

            def real(item: Any) -> Any:
                return substituted(item, _OnGpu, lambda t: tensors[t.place] if t.cast is None else done[t.cast])

            return call.op(*real(call.arguments), **{name: real(item) for name, item in call.keywords.items()})

    def answer(op: _torch.OpOverload, args: Any, kwargs: Any) -> tuple[list[Cast], _Reached]:
        with contextlib.ExitStack() as asking:
            asking.callback(set_enabled, "cuda", was_enabled)
            asking.callback(set_dtype, "cuda", was_dtype)
            set_enabled("cuda", True)
            set_dtype("cuda", torch.get_autocast_dtype("cpu"))
            return _ask(op, args, kwargs)

    answers: dict[Hashable, tuple[list[Cast], _Reached]] = {}
    was_enabled, was_dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(_torch.scoped_library("aten", "IMPL"))
        others: dict[str, Any] = {"aten": library}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for op in cuda | cpu:
                if op.namespace not in others:
                    others[op.namespace] = stack.enter_context(_torch.scoped_library(op.namespace, "IMPL"))
                rule = partial(kernel, op) if op in cuda else torch.library.fallthrough_kernel
                others[op.namespace].impl(op, rule, "AutocastCPU", allow_override=True)
        for name in STATE:
            stack.enter_context(_torch.patched(torch, name, partial(_for_the_cpu, getattr(torch, name))))
        stack.enter_context(_torch.patched(_torch, "autocasts_inside", lambda op, _: inside(op, "cuda")))
        stack.enter_context(_torch.patched(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False))
        stack.enter_context(_torch.patched(torch.cuda, "is_bf16_supported", lambda *_, **__: True))
        yield


def _for_the_cpu(function: Callable[..., Any], *args: Any, device_type: str | None = None, **kwargs: Any) -> Any:
    """One of torch's functions of the autocast state. They take the device first, and without one mean CUDA."""
    if args and isinstance(args[0], str):
        device_type, args = args[0], args[1:]
    return function("cpu" if device_type in (None, "cuda") else device_type, *args, **kwargs)


class _Reached(Exception):
    """A rule has made its casts, and calls this operator. That may be another overload, with a `dtype`."""

    def __init__(self, op: _torch.OpOverload, arguments: Any, keywords: Any) -> None:
        self.op, self.arguments, self.keywords = op, arguments, keywords


class _OnGpu(Tensor):
    """Has no data. It stands for a call's tensor at `place`, or for the result of one of the casts that a rule made."""

    place: int
    casts: list[Cast]
    cast: int | None

    def __new__(cls, like: Tensor, place: int, casts: list[Cast], cast: int | None = None) -> "_OnGpu":
        dtype = like.dtype if cast is None else casts[cast][1]
        self: _OnGpu = _torch.wrapper_tensor(cls, like.shape, dtype=dtype, device=torch.device("cuda", 0))
        self.place, self.casts, self.cast = place, casts, cast
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.to.dtype:
            raise _Reached(func, args, kwargs or {})
        place, casts = args[0].place, args[0].casts
        casts.append((place, args[1]))
        return _OnGpu(args[0], place, casts, len(casts) - 1)


def _outline(item: Any, tensors: list[Tensor]) -> Hashable:
    """All that a rule can tell of a call's arguments. Appends their tensors to `tensors`."""
    if isinstance(item, Tensor):
        tensors.append(item)
        return item.dtype, item.ndim
    return tuple([_outline(each, tensors) for each in item]) if isinstance(item, list | tuple) else repr(item)


def _ask(op: _torch.OpOverload, args: Any, kwargs: Any) -> tuple[list[Cast], _Reached]:
    """The casts that CUDA's rule makes for this call, and what it then calls."""
    casts, places = list[Cast](), itertools.count()
    with _torch.no_dispatch_modes(), _torch.no_function_modes(), _torch.without_cpu_autocast(), _torch.below_autograd():
        args, kwargs = _torch.pytree.tree_map_only(Tensor, lambda t: _OnGpu(t, next(places), casts), (args, kwargs))
        try:
            op(*args, **kwargs)
        except _Reached as reached:
            return casts, reached.with_traceback(None)
    raise AssertionError(f"autocast's rule for {op} called no operator")
