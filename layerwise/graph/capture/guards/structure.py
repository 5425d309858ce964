"""What every graph of a model depends on, whatever its code reads: submodules, tensors, modes and hooks."""

import functools
import operator
from collections.abc import Callable

import torch
from torch import nn

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph.capture.guards.reach import Reach

FORM = operator.attrgetter("requires_grad", "dtype", "shape")


class Forms:
    """The shapes and types of some tensors. They are read again only when torch's quicker check sees a change."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        self.forms: tuple[object, ...] = ()
        self.unchanged: Callable[..., bool] = lambda *_: False

    def __call__(self) -> tuple[object, ...]:
        if not self.unchanged(*self.tensors):
            self.forms, self.unchanged = tuple(map(FORM, self.tensors)), _torch.form_check(self.tensors)
        return self.forms


def ambient(device: torch.device) -> tuple[object, ...]:
    """The settings of torch that change what an operator gives, though no Python code reads them."""
    autocast = (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", device.type))
    hooks = _torch.saved_tensor_hooks()
    precision = _torch.kernel_settings() if device.type == "cuda" else ()
    defaults = torch.get_default_dtype(), tuple(map(default_device_of, _torch.function_modes()))
    return torch.is_grad_enabled(), *autocast, defaults, hooks and hooks[0].__module__, precision


def default_device_of(mode: object) -> str:
    """That is all which a mode may set, since a program's operators do not pass through it."""
    if not isinstance(mode, _torch.DeviceContext):
        raise CaptureError(f"it runs under {type(mode).__name__}, which must see every operator")
    return mode.device.type


def note_tensors(model: nn.Module, reach: Reach) -> None:
    """Before stand-ins replace them."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t)]
    for tensor in tensors:
        reach.keep(tensor, "a parameter or buffer")
    reach.measure(
        nn.Module,
        "a parameter's or buffer's form",
        Forms([t for t in tensors if t.layout is torch.strided and not t.is_nested]),
    )


def note_modules(model: nn.Module, reach: Reach) -> None:
    for path, module in model.named_modules():
        reach.keep(module, path)
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            reach.measure(module, reach.name_of(module), functools.partial(scripted_state, module))
        for name in ("training", "forward"):
            reach.attribute(module, name)
        for name in (*_torch.MEMBERS, *_torch.HOOKS):
            if isinstance(table := reach.attribute(module, name), dict):
                reach.items(table)


def scripted_state(module: torch.jit.ScriptModule) -> tuple[object, ...]:
    """TorchScript keeps a module's attributes in C++, and runs no frames."""
    values = (getattr(module, name) for name in _torch.scripted_attributes(module))
    return tuple(id(value) if isinstance(value, torch.Tensor) else repr(value) for value in values)
