"""Whole tensors on the host, so that a library's own code can save them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from layerwise._torch import pytree
from layerwise.runtime.optimizers import repoint, state_of
from layerwise.runtime.split.tensor import SplitTensor, local, split_parameters, whole
from layerwise.runtime.split.whole import swap_parameters
from layerwise.units import parse_bytes

T = TypeVar("T")


def is_split(module: nn.Module) -> bool:
    return bool(split_parameters(module))


def waits_on_the_host(module: nn.Module, device: torch.device, options: Mapping[str, Any]) -> bool:
    """Whether the weights are too large to go to the device whole, and so go there as shards once there is a plan."""
    parameters = list(module.parameters())
    if any(parameter.is_meta for parameter in parameters):
        return True
    if device.type != "cuda" or any(parameter.device.type != "cpu" for parameter in parameters):
        return False
    memory = options.get("memory") or torch.cuda.get_device_properties(device).total_memory
    return 2 * sum(parameter.nbytes for parameter in parameters) > parse_bytes(memory, "memory")


def on_the_host(state: T, keeps: bool) -> T:
    """`state` with its split tensors whole and on the CPU, on a rank that `keeps` them. Collective, if it has any.

    The device holds one whole tensor at a time, and tied weights stay tied.
    """
    copies: dict[int, Tensor] = {}

    def gather(tensor: SplitTensor) -> Tensor:
        if id(local(tensor)) not in copies:
            full = whole(tensor).detach()
            copies[id(local(tensor))] = full.to("cpu", copy=True) if keeps else tensor
        return copies[id(local(tensor))]

    result: T = pytree.tree_map_only(SplitTensor, gather, state)
    if hasattr(state, "__dict__"):  # a state dict's versions of the modules
        vars(result).update(vars(state))
    return result


def whole_parameters(parameters: Sequence[Tensor], keeps: bool) -> list[Any]:
    plain = (on_the_host(parameter, keeps) for parameter in parameters)
    return [p if full is p else nn.Parameter(full, p.requires_grad) for p, full in zip(parameters, plain, strict=True)]


@contextlib.contextmanager
def whole_weights(module: nn.Module, keeps: bool, wanted: Callable[[str, Tensor], bool]) -> Iterator[None]:
    """A rank that `keeps` them has the `wanted` parameters whole, to read. Collective, if any is split."""
    split = [parameter for name, parameter in split_parameters(module).items() if wanted(name, parameter)]
    plain = whole_parameters(split, keeps)
    swap_parameters(module, split, plain)
    try:
        yield
    finally:
        swap_parameters(module, plain, split)


@contextlib.contextmanager
def whole_states(optimizers: Sequence[Optimizer], keeps: bool) -> Iterator[None]:
    """On a rank that `keeps` them, `state_dict` gives whole tensors. Collective, if any is split."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            if any(type(p) is SplitTensor for group in optimizer.param_groups for p in group["params"]):
                saved = on_the_host(optimizer.state_dict(), keeps)
                stack.enter_context(optimizer.register_state_dict_post_hook(lambda *_, saved=saved: saved))
        yield


def make_whole(module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Leaves a plain model on the CPU, with the optimizers' state. Collective, if any parameter is split."""
    split: list[Any] = list(split_parameters(module).values())
    plain = whole_parameters(split, keeps=True)
    swap_parameters(module, split, plain)
    for optimizer in optimizers if split else ():
        states = state_of(optimizer)
        for parameter in list(states):
            states[parameter] = on_the_host(states[parameter], keeps=True)
        repoint(optimizer, dict(zip(split, plain, strict=True)))
