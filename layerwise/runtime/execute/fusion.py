"""Compiles a program's regions with Inductor, which keeps the results on disk."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from layerwise import _torch
from layerwise.graph.ir import Value
from layerwise.runtime.execute.bind import Call, Step, plain_modes
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.execute.regions import Region, trace

INDUCTOR = {
    "allow_buffer_reuse": False,  # a reused buffer would order kernels that are independent
    "triton.cudagraphs": False,
    "comprehensive_padding": False,  # the next region expects dense tensors
}


def fuse(executor: Executor, given: Mapping[Value, Tensor]) -> None:
    """Replaces the executor's steps by compiled regions, for tensors with the strides of `given`."""
    compiled: dict[str, Callable[..., Any]] = {}  # repeated blocks compile once

    def steps(items: list[Step | Region]) -> list[Step]:
        wanted = (item for item in items if isinstance(item, Step) or item.outputs)
        return [item if isinstance(item, Step) else region_step(item, compiled) for item in wanted]

    forward, backward = trace(executor, given)
    with plain_modes(executor.device):
        executor.use(steps(forward), steps(backward))
    executor.fused = True


def region_step(region: Region, compiled: dict[str, Callable[..., Any]]) -> Step:
    module, examples = region.module(), list(region.inputs.values())
    distinct = list(dict.fromkeys(region.outputs.values()))
    positions = [distinct.index(node) for node in region.outputs.values()]
    strides = [example.stride() for example in examples]
    function: Callable[..., Any] = lambda tensors: module.forward(*tensors)  # noqa: E731
    if region.computes:
        key = repr((module.code, [(t.shape, t.stride(), t.dtype, t.device) for t in examples]))
        function = compiled[key] = compiled.get(key) or _torch.compile_graph(module, examples, INDUCTOR)

    def run(_: Call, tensors: list[Tensor]) -> Sequence[Tensor]:
        tensors[:] = map(with_strides, tensors, strides)
        results = function(tensors)
        return [results[position] for position in positions]

    return Step(run, list(region.inputs), list(region.outputs))


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    if all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    result = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result[distinct].copy_(tensor[distinct])
    return result
