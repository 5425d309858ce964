"""Joins the traces of the steps between boundaries into one graph of operators each, for the compiler to fuse."""

import functools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from layerwise import _torch
from layerwise.graph.ir import Value, empty
from layerwise.graph.operators import substitute, substituted
from layerwise.program.cuts import block_cuts
from layerwise.program.tasks import Task
from layerwise.runtime.execute.bind import Call, Step, plain_modes
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.execute.traces import Form, Hole, Note, Trace, kind_of
from layerwise.runtime.ranks.lanes import Lanes


@dataclass(eq=False)
class Traced:
    """A tensor of the program. One that is no view exists outside regions as `key`, or is made in `region`."""

    form: Form
    key: Hashable = None
    region: "Region | None" = None
    view: "Operation | None" = None


class Operation(NamedTuple):
    note: Note
    operands: list[Traced]
    results: list[Traced]


class TracedContext(NamedTuple):
    trace: Trace
    tensors: list[Traced]


@dataclass(eq=False)
class Region:
    """Its tensors are numbered in the order in which they are first needed or made."""

    numbers: dict[Traced, int] = field(default_factory=dict)
    inputs: dict[Hashable, Traced] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    outputs: dict[Hashable, int] = field(default_factory=dict)

    def need(self, tensor: Traced) -> int:
        if tensor not in self.numbers:
            if tensor.view is not None:  # made again here, so that no view crosses a boundary
                self.add(tensor.view)
            else:
                if tensor.key is None and tensor.region is not None:
                    tensor.key = tensor
                    tensor.region.outputs[tensor] = tensor.region.numbers[tensor]
                self.inputs[tensor.key], self.numbers[tensor] = tensor, len(self.numbers)
        return self.numbers[tensor]

    def add(self, operation: Operation) -> None:
        for tensor in operation.operands:
            self.need(tensor)
        self.operations.append(operation)
        for tensor in operation.results:
            self.numbers[tensor] = len(self.numbers)

    @property
    def computes(self) -> bool:
        """Or only makes views."""
        return not all(operation.note.is_view for operation in self.operations)

    @property
    def returned(self) -> list[int]:
        return sorted(set(self.outputs.values()))

    def identity(self) -> Hashable:
        """Equal for regions that give equal modules."""
        inputs = tuple((self.numbers[tensor], tensor.form.text) for tensor in self.inputs.values())
        lines = tuple((note.op, note.text, *map(self.numbers.get, operands)) for note, operands, _ in self.operations)
        return inputs, lines, tuple(self.returned)

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        nodes = {tensor: graph.placeholder(f"input_{index}") for index, tensor in enumerate(self.inputs.values())}
        for note, operands, results in self.operations:
            fill = functools.partial(next, map(nodes.__getitem__, operands))
            args, kwargs = substituted(note.args, Hole, fill), substitute(note.kwargs, Hole, fill)
            node = graph.call_function(note.op, tuple(args), kwargs)
            for tensor, place in zip(results, note.places, strict=True):
                nodes[tensor] = node if place is None else graph.call_function(operator.getitem, (node, place))
        tensors = list(self.numbers)
        graph.output(tuple(nodes[tensors[number]] for number in self.returned))
        return fx.GraphModule(torch.nn.Module(), graph)


class RegionMaker:
    """Goes through an executor's steps in running order, under a fake mode."""

    def __init__(self, executor: Executor) -> None:
        self.program, self.call = executor.program, Call(Lanes(executor.device))
        self.region = Region()
        self.values: dict[Hashable, Any] = {}
        self.exposed: set[Hashable] = set()
        self.absent: list[Hashable] = []  # the gradients that nothing gives, of those that this phase must expose
        self.traces: dict[Hashable, Trace] = {}

    def outside(self, key: Hashable, tensor: Tensor | None) -> None:
        self.values[key] = None if tensor is None else Traced(Form(tensor), key)
        self.exposed.add(key)

    def phase(self, tasks: Sequence[Task], steps: Sequence[Step], results: Iterable[Hashable]) -> list[Step | Region]:
        items: list[Step | Region] = []
        self.absent = []
        cuts = block_cuts(self.program, tasks)
        wanted = dict.fromkeys([*results, *(key for step in steps if step.boundary for key in step.reads)])
        self._expose(key for key in wanted if key in self.values)
        for task, step in zip(tasks, steps, strict=True):
            if step.boundary or task in cuts:
                items.append(self.region)
                self.region = Region()
            if step.boundary:
                items.append(step)
                fakes = [tensor and tensor.form.new() for tensor in map(self.values.__getitem__, step.reads)]
                for key, tensor in zip(step.writes, step.imitate(fakes), strict=True):
                    self.outside(key, tensor)
            else:
                self._follow(task, step)
                self._expose(key for key in step.writes if key in wanted)
        items.append(self.region)
        self.region = Region()
        nothing = [None] * len(self.absent)
        return [Step(lambda *_: nothing, [], self.absent), *items]

    def _expose(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if key not in self.exposed:
                self.exposed.add(key)
                if self.values[key] is None:
                    self.absent.append(key)
                else:
                    self.region.outputs[key] = self.region.need(self.values[key])

    def _follow(self, task: Task, step: Step) -> None:
        given = [self.values[key] for key in step.reads]
        arguments = [item.form if isinstance(item, Traced) else item and item.trace for item in given]
        kind = kind_of(task), *(item.text if isinstance(item, Form) else item for item in arguments)
        if kind not in self.traces:
            self.traces[kind] = Trace(functools.partial(step.function, self.call), arguments).take()
        trace = self.traces[kind]
        tensors = [tensor for item in given if isinstance(item, TracedContext) for tensor in item.tensors]
        tensors += [item for item in given if isinstance(item, Traced)]
        for note in trace.notes:
            operation = Operation(note, [tensors[number] for number in note.operands], list(map(Traced, note.forms)))
            for tensor in operation.results:
                tensor.region, tensor.view = (None, operation) if note.is_view else (self.region, None)
            tensors += operation.results
            if not note.is_view:
                self.region.add(operation)
        for key, result in zip(step.writes, trace.results, strict=True):
            self.values[key] = tensors[result] if isinstance(result, int) else result and TracedContext(trace, tensors)


def output_like(executor: Executor, index: int) -> Tensor:
    value = executor.program.graph.outputs[index]
    return empty(value.shape, value.order, value.dtype, executor.device)


def trace(executor: Executor, given: Mapping[Value, Tensor]) -> list[list[Step | Region]]:
    """The executor's phases, with a region in place of each run of local steps."""
    program, maker, found = executor.program, RegionMaker(executor), []
    with plain_modes(executor.device), _torch.fake_mode():
        for value, real in {**given, **executor.constants}.items():
            maker.outside(program.given[value], Form(real).new())
        for index, slot in program.output_gradients.items():
            maker.outside(slot, output_like(executor, index) if index in executor.seeds else None)
        for phase, steps in zip(program.phases, executor.steps, strict=True):
            found.append(maker.phase(phase.tasks, steps, phase.gives.values()))
    return found
