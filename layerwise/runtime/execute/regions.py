"""Traces the steps between boundaries into one graph of operators each, for the compiler to fuse.

Forward and backward are traced in one pass on fake tensors, so a tensor that autograd saved simply
shows as made in one region and used in another.
"""

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from layerwise import _torch
from layerwise.graph.ir import Value, empty
from layerwise.graph.operators import tensors_in
from layerwise.runtime.execute.bind import Call, Step, plain_modes
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.ranks.lanes import Lanes

aten = torch.ops.aten
IDENTITIES = (aten.detach.default, aten.alias.default)
RESHAPES = (aten.view.default, _torch.UNSAFE_VIEW)


@dataclass(eq=False)
class Region:
    graph: fx.Graph = field(default_factory=fx.Graph)
    nodes: dict[int, fx.Node] = field(default_factory=dict)
    inputs: dict[Hashable, Tensor] = field(default_factory=dict)
    outputs: dict[Hashable, fx.Node] = field(default_factory=dict)
    last_input: fx.Node | None = None
    computes: bool = False  # or only makes views

    def module(self) -> fx.GraphModule:
        self.graph.output(tuple(dict.fromkeys(self.outputs.values())))
        return fx.GraphModule(torch.nn.Module(), self.graph)


class RegionRecorder(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.region = Region()
        self.alive: list[Tensor] = []  # so that no id is used twice
        self.keys: dict[int, Hashable] = {}  # of the tensors that exist outside regions
        self.makers: dict[int, Region] = {}
        self.views: dict[int, tuple[Any, Sequence[Any], Mapping[str, Any], Any]] = {}

    def outside(self, key: Hashable, tensor: Tensor) -> Tensor:
        self.alive.append(tensor)
        self.keys[id(tensor)] = key
        return tensor

    def node(self, tensor: Tensor) -> fx.Node:
        region, identity = self.region, id(tensor)
        if identity not in region.nodes:
            if identity in self.views:  # made again here, so that no view crosses a boundary
                self.emit(*self.views[identity])
            else:
                if identity not in self.keys:
                    self.keys[identity] = identity
                    self.makers[identity].outputs[identity] = self.makers[identity].nodes[identity]
                with (
                    region.graph.inserting_after(region.last_input)
                    if region.last_input
                    else region.graph.inserting_before()
                ):
                    region.last_input = region.nodes[identity] = region.graph.placeholder(f"input_{len(region.inputs)}")
                region.inputs[self.keys[identity]] = tensor
        return region.nodes[identity]

    def emit(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        original: Any = args[0] if args else None
        args, kwargs = _torch.pytree.tree_map_only(Tensor, self.node, (tuple(args), dict(kwargs)))
        if func in IDENTITIES or (func in RESHAPES and result.shape == original.shape):
            self.region.nodes[id(result)] = args[0]
            return
        # Real kernels may give other strides than fake ones, which `view` would refuse.
        node = self.region.graph.call_function(aten.reshape.default if func in RESHAPES else func, args, kwargs)
        if isinstance(result, Tensor):
            self.region.nodes[id(result)] = node
        for index, item in enumerate(result) if isinstance(result, list | tuple) else ():
            if isinstance(item, Tensor):
                self.region.nodes[id(item)] = self.region.graph.call_function(operator.getitem, (node, index))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = tensors_in(result)
        if func is aten.lift_fresh.default and not result.ndim:  # a Python number, as in `x[mask] = 0`
            with _torch.no_dispatch_modes():
                func, args = aten.scalar_tensor.default, (args[0].item(),)
            kwargs = {"dtype": result.dtype, "device": result.device}
        if tensors or _torch.schema(func).is_mutable:
            self.emit(func, args, kwargs or {}, result)
            is_view = func.is_view or func is _torch.UNSAFE_VIEW
            self.region.computes |= not is_view
            for tensor in tensors:
                self.alive.append(tensor)
                if is_view:
                    self.views[id(tensor)] = func, args, kwargs or {}, result
                else:
                    self.makers[id(tensor)] = self.region
                    if torch.Tag.inplace_view in func.tags:
                        self.views.pop(id(tensor), None)
        return result


def output_like(executor: Executor, index: int) -> Tensor:
    value = executor.program.graph.outputs[index]
    return empty(value.shape, value.order, value.dtype, executor.device)


def trace(executor: Executor, given: Mapping[Value, Tensor]) -> tuple[list[Step | Region], list[Step | Region]]:
    """The executor's forward and backward, with a region in place of each run of local steps."""
    program, recorder, mode = executor.program, RegionRecorder(), _torch.fake_mode()
    values: dict[Hashable, Any] = {}
    call = Call(Lanes(executor.device))

    def expose(keys: Iterable[Hashable], items: list[Step | Region]) -> None:
        """Ends the region, which gives `keys` as outputs."""
        for key in keys:
            if recorder.keys.get(id(values[key])) != key and key not in exposed:
                exposed.add(key)
                recorder.region.outputs[key] = recorder.node(values[key])
        items.append(recorder.region)
        recorder.region = Region()

    def phase(steps: list[Step], results: Iterable[Hashable]) -> list[Step | Region]:
        items: list[Step | Region] = []
        for step in steps:
            arguments = [values[key] for key in step.reads]
            if step.boundary:
                expose(step.reads, items)
                items.append(step)
                imitated = zip(step.writes, step.imitate(arguments), strict=True)
                values.update({key: recorder.outside(key, tensor) for key, tensor in imitated})
            else:
                with recorder:
                    values.update(zip(step.writes, step.function(call, arguments), strict=True))
        expose(results, items)
        return items

    exposed: set[Hashable] = set()
    with plain_modes(executor.device), mode:
        for value, real in {**given, **executor.constants}.items():
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
            values[program.given[value]] = recorder.outside(program.given[value], fake)
        forward = phase(executor.forward_steps, program.outputs)
        for index, slot in program.output_gradients.items():
            values[slot] = recorder.outside(slot, output_like(executor, index))
        return forward, phase(executor.backward_steps, program.gradients.values())
