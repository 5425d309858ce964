"""The end of a training step: clipping, and the optimizer's update.

SGD, Adam and AdamW run as torch's fused kernels on this rank's shards, whatever the optimizer's own flags say. The
kernels scale the gradients as they read them. Any other optimizer takes its own step, as these do for their first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from layerwise import _torch
from layerwise.runtime.split.tensor import SplitTensor, local

FUSED_DTYPES = {
    "cpu": {torch.float32, torch.float64},
    "cuda": {torch.float16, torch.bfloat16, torch.float32, torch.float64},
}
NORM_FLOOR = 1e-6  # `clip_grad_norm_`'s


class GroupTensors(NamedTuple):
    """Of the parameters in one group that have a gradient."""

    settings: dict[str, Any]
    parameters: list[Tensor]
    shards: list[Tensor]
    gradients: list[Tensor]
    state: dict[str, list[Tensor]]


def state_names(optimizer: Optimizer, group: dict[str, Any]) -> tuple[str, ...]:
    if type(optimizer) is SGD:
        return ("momentum_buffer",) * bool(group["momentum"])
    return ("step", "exp_avg", "exp_avg_sq", *("max_exp_avg_sq",) * bool(group["amsgrad"]))


def fusible_groups(optimizer: Optimizer, parameters: Sequence[Tensor]) -> list[GroupTensors] | None:
    """None unless the kernels would do all that `step` does, for just the gradients that `parameters` have."""
    if type(optimizer) not in (SGD, Adam, AdamW) or _torch.has_step_hooks(optimizer):
        return None
    groups = []
    for settings in optimizer.param_groups:
        own = [parameter for parameter in settings["params"] if parameter.grad is not None]
        states, names = [optimizer.state.get(parameter, {}) for parameter in own], state_names(optimizer, settings)
        if settings["differentiable"] or any(state.get(name) is None for state in states for name in names):
            return None
        state = {name: [local(state[name]) for state in states] for name in names}
        group = GroupTensors(settings, own, list(map(local, own)), [local(p.grad) for p in own], state)
        if not is_laid_out_alike(group):
            return None
        groups += [group] if own else []
    stepped = [id(parameter) for group in groups for parameter in group.parameters]
    return groups if sorted(stepped) == sorted(id(p) for p in parameters if p.grad is not None) else None


def is_laid_out_alike(group: GroupTensors) -> bool:
    """The kernels walk all of a parameter's tensors in the order of memory."""
    if any(gradient.layout != torch.strided for gradient in group.gradients):
        return False
    columns = (group.shards, group.gradients, *(own for name, own in group.state.items() if name != "step"))
    first, *others = ([(t.stride(), t.dtype, t.device) for t in column] for column in columns)
    return all(other == first for other in others) and all(d in FUSED_DTYPES[device.type] for _, d, device in first)


@torch.no_grad()
def update(
    optimizer: Optimizer, parameters: Sequence[Tensor], max_norm: float | None, agree: Callable[[bool], bool]
) -> Tensor | None:
    """Returns the gradients' norm, if they are clipped. `agree` turns this rank's wish to fuse into all ranks'."""
    groups, norm = fusible_groups(optimizer, parameters), None
    if agree(bool(groups)) and groups:
        norm = None if max_norm is None else total_norm(groups)
        divisor = None if norm is None else ((norm + NORM_FLOOR) / max_norm).clamp(min=1)  # type: ignore[operator]
        for group in groups:
            fused_step(optimizer, group, divisor)
        optimizer.zero_grad()  # so that its own step does nothing, but a scheduler still sees one
    elif max_norm is not None:
        norm = nn.utils.clip_grad_norm_(parameters, max_norm)
    with torch.enable_grad():
        optimizer.step()
    optimizer.zero_grad()
    return norm


def total_norm(groups: Sequence[GroupTensors]) -> Tensor:
    """Collective if the parameters are split. Of the ranks that hold copies of a shard, one counts it."""
    parameters = [parameter for group in groups for parameter in group.parameters]
    gradients = [gradient for group in groups for gradient in group.gradients]
    if type(parameters[0]) is not SplitTensor:
        return nn.utils.get_total_norm(gradients)
    counted = [g for p, g in zip(parameters, gradients, strict=True) if p.sharding.is_first_copy and g.numel()]  # type: ignore[attr-defined]
    dtype = functools.reduce(torch.promote_types, {gradient.dtype for gradient in gradients})
    squares = nn.utils.get_total_norm(counted).to(gradients[0].device, torch.promote_types(dtype, torch.float32)) ** 2
    dist.all_reduce(squares)
    return squares.sqrt().to(dtype)


def fused_step(optimizer: Optimizer, group: GroupTensors, divisor: Tensor | None) -> None:
    settings, state, device = group.settings, group.state, group.shards[0].device
    if divisor is not None and (divisor.dtype == torch.float64 or device.type == "cpu"):  # the kernels take a float32
        _torch.divide_all(group.gradients, divisor)
        divisor = None
    common = {name: settings[name] for name in ("lr", "weight_decay", "maximize")}
    common |= {"fused": True, "grad_scale": None if divisor is None else divisor.float()}
    if type(optimizer) is SGD:
        own = {name: settings[name] for name in ("momentum", "dampening", "nesterov")}
        buffers: Any = state.get("momentum_buffer") or [None] * len(group.shards)
        sgd(group.shards, group.gradients, buffers, **own, **common)
    else:
        steps = state["step"]
        if steps[0].device != device or steps[0].dtype != torch.float32:  # as an optimizer that is not fused has them
            steps = list(torch.stack(steps).float().to(device, non_blocking=True).unbind())
            _torch.add_to_all(state["step"], 1)
        own = {name: settings[name] for name in ("amsgrad", "eps", "decoupled_weight_decay")}
        own["beta1"], own["beta2"] = settings["betas"]
        largest = state.get("max_exp_avg_sq", [])
        adam(group.shards, group.gradients, state["exp_avg"], state["exp_avg_sq"], largest, steps, **own, **common)
    torch.autograd.graph.increment_version(group.parameters)
