"""Runs a program's steps in order, and frees each tensor after its last reader."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from layerwise.graph import operators
from layerwise.graph.factors import Operand
from layerwise.graph.ir import Graph, Value
from layerwise.graph.kernels import strides
from layerwise.program.tasks import Program
from layerwise.runtime.execute.bind import Binder, Call, Step, plain_modes
from layerwise.runtime.execute.pinned import host_slab
from layerwise.runtime.ranks.lanes import Lanes, Links, Pending


class Executor:
    def __init__(self, program: Program, links: Links) -> None:
        self.program, self.device = program, links.device
        self.binder = Binder(program, links)
        self.constants = {v: t for v, t in fold_constants(program.graph, self.device).items() if v in program.given}
        self.fused = False
        self.use(
            [self.binder.bind(task) for task in program.forward], [self.binder.bind(task) for task in program.backward]
        )

    def use(self, forward: list[Step], backward: list[Step]) -> None:
        self.forward_steps, self.backward_steps = forward, backward
        needed = mark_frees(backward, self.program.gradients.values())
        self.saved = needed - set(self.program.output_gradients.values())
        mark_frees(forward, [*self.saved, *self.program.outputs])

    def new_call(self, sync: bool = True, lanes: Lanes | None = None) -> Call:
        call = Call(lanes or Lanes(self.device), sync)
        if self.binder.slab_bytes:
            call.slab = host_slab(self.binder.slab_bytes, self.device)
        return call

    def forward(self, call: Call, given: Mapping[Value, Tensor]) -> list[Tensor]:
        call.values = {self.program.given[value]: tensor for value, tensor in {**given, **self.constants}.items()}
        with plain_modes(self.device):
            run(self.forward_steps, call)
            outputs = [ready(call.values[slot]) for slot in self.program.outputs]
        call.values = {key: value for key, value in call.values.items() if key in self.saved}
        return outputs

    def backward(self, call: Call, output_gradients: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `program.gradients`, in its order."""
        call.values.update(zip(self.program.output_gradients.values(), output_gradients, strict=True))
        with plain_modes(self.device):
            run(self.backward_steps, call)
            gradients = [ready(call.values[slot]) for slot in self.program.gradients.values()]
        call.values = {}
        return gradients


def ready(value: Any) -> Any:
    return value.wait() if type(value) is Pending else value


def run(steps: Sequence[Step], call: Call) -> None:
    values = call.values
    for step in steps:
        arguments = [ready(values[key]) for key in step.reads]
        for key in step.frees:  # before the call, so that a region can let go of each as it goes
            values.pop(key, None)
        results = zip(step.writes, step.function(call, arguments), strict=True)
        values.update((key, result) for key, result in results if key not in step.frees)
        del arguments, results


def mark_frees(steps: Sequence[Step], kept: Iterable[Hashable]) -> set[Hashable]:
    """Returns what must exist before the steps run."""
    needed = set(kept)
    for step in reversed(steps):
        step.frees = {*step.reads, *step.writes} - needed
        needed.difference_update(step.writes)
        needed.update(step.reads)
    return needed


def fold_constants(graph: Graph, device: torch.device) -> dict[Value, Tensor]:
    layers = (*graph.constants, *graph.layers)
    values = (*(value for layer in layers for value in layer.operands), *graph.outputs, *(v for _, v in graph.updates))
    found = {value: value.data for value in values if value.kind == "constant" and value.data is not None}
    with plain_modes(device):
        for layer in graph.constants:
            tensors = strides.arranger(layer)([found[value] for value in layer.operands])
            arguments = operators.substitute(layer.arguments, Operand, lambda o, tensors=tensors: tensors[o.index])  # type: ignore[misc]
            with torch.autocast(device.type, layer.autocast, enabled=layer.autocast is not None):
                found.update(zip(layer.results, operators.invoke(layer.op, arguments, layer.writes), strict=True))
    return found
