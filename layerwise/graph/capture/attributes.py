"""Guards what `forward` can read or change of a tensor without calling an operator, where no tracer sees it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph.capture.guards import observer
from layerwise.graph.capture.guards.origins import PACKAGES
from layerwise.graph.capture.guards.reach import Reach
from layerwise.graph.capture.tracer import Record, Tracer

STOCK: Any = _torch.TensorBase
STOCK_CONVERT: Callable[..., torch.nn.Module] = getattr(torch.nn.Module, _torch.CONVERT)


def refusing(deed: str) -> Callable[..., None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise CaptureError(f"its forward {deed}")

    return refuse


@contextlib.contextmanager
def guarded(tracer: Tracer, reach: Reach) -> Iterator[None]:
    def asked(tensor: Tensor) -> Record | None:
        """Its record, if the model's code is asking. torch's machinery needs the truth about the fake tensor."""
        frame = sys._getframe(2)
        frame = sys._getframe(3) if frame.f_code.co_filename == observer.__file__ else frame  # a stand-in for `getattr`
        file = frame.f_code.co_filename
        return None if file.startswith(PACKAGES) and file != F.__file__ else tracer.records.get(id(tensor))

    def requires_grad(tensor: Tensor) -> bool:
        """Below autograd no result does, and the model's `if y.requires_grad:` must not go by that."""
        record = asked(tensor)
        return (record is not None and record.tracked) or STOCK.requires_grad.__get__(tensor)

    def set_requires_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
        record = tracer.records.get(id(tensor))
        if record and record.parent is None and record.memory.original.kind in ("input", "parameter", "buffer"):
            value = record.memory.original
            if requires_grad != record.tracked:
                raise CaptureError(f"its forward changes `requires_grad` of {value.kind} '{value.name}'")
        STOCK.requires_grad.__set__(tensor, requires_grad)
        return tensor

    def set_data(tensor: Tensor, data: Tensor) -> None:
        if id(tensor) in tracer.records:
            raise CaptureError("its forward assigns to a tensor's `data`")
        STOCK.data.__set__(tensor, data)

    def of_autograd(name: str) -> property:
        def read(tensor: Tensor) -> Any:
            if (record := asked(tensor)) and record.tracked:
                raise CaptureError(f"its forward reads a tensor's `{name}`")
            return getattr(STOCK, name).__get__(tensor)

        return property(read, getattr(STOCK, name).__set__)

    def missing(tensor: Tensor, name: str) -> Any:
        if asked(tensor) and id(tensor) in tracer.declared and not name.startswith("__"):
            with observer.Unobserved():
                reach.attribute(tracer.declared[id(tensor)], name)  # it may be attached later
            if hasattr(tracer.declared[id(tensor)], name):
                raise CaptureError(f"its forward reads `{name}`, which was attached to a tensor")
        raise AttributeError(f"'Tensor' object has no attribute '{name}'")

    def attach(tensor: Tensor, name: str, value: Any) -> None:
        if id(tensor) in tracer.declared and (name == "grad" or not hasattr(Tensor, name)) and asked(tensor):
            raise CaptureError(f"its forward sets `{name}` of a parameter, buffer or input")
        object.__setattr__(tensor, name, value)

    def convert(module: torch.nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True) -> torch.nn.Module:
        """`self.layer.to(dtype)` changes nothing, most of the time. A module that the call made may change."""
        changed = [t for t in (*module.parameters(recurse), *module.buffers(recurse)) if change(t) is not t]
        if any(id(tensor) in tracer.declared for tensor in changed):
            raise CaptureError("its forward converts a module's parameters or buffers")
        return STOCK_CONVERT(module, change, recurse) if changed else module

    watching = refusing("puts a hook on a tensor, or retains a gradient")
    attributes = {
        "requires_grad": property(requires_grad, set_requires_grad),  # type: ignore[arg-type]
        "__getattr__": missing,
        "__setattr__": attach,
        "requires_grad_": set_requires_grad,
        "data": property(STOCK.data.__get__, set_data),
        **{name: of_autograd(name) for name in ("grad", "grad_fn", "is_leaf")},
        **dict.fromkeys(("register_hook", "register_post_accumulate_grad_hook", "retain_grad"), watching),
    }
    seeding = dict.fromkeys(("manual_seed", "seed", "set_rng_state"), refusing("seeds torch's generator"))
    owners = (
        (_torch.FakeTensor, attributes),
        (torch, {**seeding, "set_default_dtype": refusing("changes the default dtype")}),
        (torch.random, seeding),
        (torch.nn.Module, {_torch.CONVERT: convert}),
        (torch.cuda, {**seeding, "manual_seed_all": seeding["seed"]}),
    )
    with contextlib.ExitStack() as stack:
        for owner, replacements in owners:
            for name, replacement in replacements.items():
                stack.enter_context(_torch.patched(owner, name, replacement))
        yield
