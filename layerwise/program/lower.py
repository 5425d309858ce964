"""Lowers placed layers to a program: forward, backward, and the transfers between them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial

from layerwise.graph.ir import Value
from layerwise.graph.layout import Layout, home, replica_axes, stored
from layerwise.graph.local import Placed
from layerwise.program import transfers
from layerwise.program.cuts import block_numbers, parameter_blocks
from layerwise.program.routes import route
from layerwise.program.stores import Stores
from layerwise.program.tasks import (
    FORWARD,
    Backward,
    Collective,
    Convert,
    Forward,
    Move,
    Pack,
    Program,
    Slot,
    Sum,
    Task,
    Update,
    slot_for,
)  # fmt: skip
from layerwise.program.transfers import Buckets, Gatherer, Parcel


def lower(program: Program, steps: Sequence[Placed]) -> None:
    """Fills in `program`. `steps` are the graph's layers, or what passes have made of them, in running order."""
    lowering = Lowering(program, steps)
    lowering.forward()
    lowering.backward()


def is_counter(buffer: Value, final: Value) -> bool:
    layer = final.producer
    adds = layer is not None and "adds" in layer.traits and layer.operands == [buffer]
    return adds and layer is not None and (layer.arguments["other"], layer.arguments["alpha"]) == (1, 1)


class Lowering:
    def __init__(self, program: Program, steps: Sequence[Placed]) -> None:
        self.program, self.mesh, graph = program, program.mesh, program.graph
        used = {value for step in steps for value in step.layer.operands}.union(graph.outputs)
        self.counters = {final: b for b, final in graph.updates if is_counter(b, final) and final not in used}
        self.steps = [step for step in steps if step.layer.results[0] not in self.counters]
        self.tasks, self.blocks = program.forward, parameter_blocks(program.source)
        self.sources: dict[Value, tuple[Slot, Layout]] = {}
        self.moved: dict[tuple[Value, Layout], Slot] = {}
        self.forwards: dict[Placed, Forward] = {}
        self.gathers = {step: list(map(self.gather, step.layer.operands, step.operands)) for step in self.steps}
        self.urgent: set[Task] = set()  # the transfers that a layer waits for
        self.terms: dict[Value, dict[Layout, Slot]] = {}  # of gradients
        self.home = partial(home, mesh=self.mesh, replicas=program.replicas)
        constants = [value for value in used.union(final for _, final in graph.updates) if value.kind == "constant"]
        order = {value: index for index, value in enumerate(v for step in steps for v in step.layer.operands)}
        constants.sort(key=lambda value: (order.get(value, -1), value.name))
        for value in (*graph.inputs, *graph.parameters, *graph.buffers, *constants):
            layout = self.stored(value) if value.kind == "parameter" else self.home(value)
            program.given[value] = slot_for(value, layout)
            self.sources[value] = program.given[value], layout

    def stored(self, value: Value) -> Layout:
        return stored(value, self.mesh, self.program.storage[value.name])

    def source(self, value: Value) -> Slot:
        if value not in self.sources:  # a parameter in another precision: cast first, so that less travels
            self.sources[value] = self.cast(value), self.stored(value)
        return self.sources[value][0]

    def cast(self, value: Value) -> Slot:
        slot = self.program.given[value.stored]
        if value.cast_of is None:
            return slot
        self.tasks.append(Convert([slot], [slot_for(value, self.stored(value), " cast")], value))
        return self.tasks[-1].writes[0]

    def gather(self, value: Value, layout: Layout) -> Move | None:
        """The move that brings a parameter into `layout`, if that takes other ranks."""
        hops = route(self.stored(value), layout, self.mesh) if value.kind == "parameter" else ()
        return Move(value, hops[0]) if hops and hops[0].kind != "local" else None

    def move(self, value: Value, slot: Slot, source: Layout, target: Layout) -> Slot:
        first = len(self.tasks)
        slot = transfers.move(self.tasks, value, slot, source, target, self.mesh)
        if value.kind != "parameter":
            self.urgent.update(task for task in self.tasks[first:] if isinstance(task, Pack | Collective))
        return slot

    def fetch(self, value: Value, layout: Layout) -> Slot:
        if (value, layout) not in self.moved:
            self.moved[value, layout] = self.move(value, self.source(value), self.sources[value][1], layout)
        return self.moved[value, layout]

    def forward(self) -> None:
        needs = [need for step in self.steps for need in self.gathers[step] if need]
        gatherer = Gatherer(self.tasks, needs, self.cast, self.blocks)
        for step in self.steps:
            layer = step.layer
            wanted = zip(layer.operands, step.operands, self.gathers[step], strict=True)
            reads = [gatherer.get(need) if need else self.fetch(value, layout) for value, layout, need in wanted]
            writes = []
            for index, (value, layout) in enumerate(zip(layer.results, step.results, strict=True)):
                view_of = reads[0] if index in layer.autograd.views else None
                writes.append(slot_for(value, layout, f"#{index}" if index else "", view_of))
                self.sources[value] = writes[-1], layout
            if layer.autograd.outputs:
                writes.append(Slot(f"{layer.name} context", int(layer.autograd.private_bytes * step.share)))
            self.forwards[step] = Forward(reads, writes, step)
            self.tasks.append(self.forwards[step])
        for index, value in enumerate(self.program.graph.outputs):
            self.program.phases[FORWARD].gives[index] = self.fetch(value, self.home(value))
        self.update_buffers()
        self.program.forward = transfers.send_early(self.tasks, self.urgent)

    def update_buffers(self) -> None:
        """Every rank takes its own replica's."""
        buckets = Buckets(self.tasks, transfers.BUCKET_BYTES)
        new: dict[Value, Slot] = {}
        for buffer, final in self.program.graph.updates:
            if final in self.counters:
                continue
            slot, layout = self.sources[final]
            hops = route(layout, self.home(final), self.mesh)
            buckets.add(Parcel(final, slot, hops, partial(new.__setitem__, buffer)))
        buckets.flush()
        if buffers := [self.program.given[buffer] for buffer in (*new, *self.counters.values())]:
            self.tasks.append(Update([*buffers, *new.values()], [], len(self.counters)))

    def add_term(self, value: Value, layout: Layout, slot: Slot) -> None:
        terms = self.terms.setdefault(value, {})
        terms[layout] = self.add([terms[layout], slot]) if layout in terms else slot

    def add(self, slots: list[Slot]) -> Slot:
        if len(slots) > 1:
            self.tasks.append(Sum(slots, [Slot(slots[0].name, slots[0].size_bytes)]))
            return self.tasks[-1].writes[0]
        return slots[0]

    def gradient(self, value: Value, layout: Layout) -> Slot:
        return self.add([self.move(value, slot, own, layout) for own, slot in self.terms.pop(value).items()])

    def backward(self) -> None:
        program, graph = self.program, self.program.graph
        self.tasks, self.urgent = program.backward, set()
        for index, value in enumerate(graph.outputs):
            if value.differentiable:
                layout = self.home(value)
                if value.shared:  # each replica has a gradient of its own for a parameter that the model returns
                    layout = Layout(layout.cuts, replica_axes(self.mesh, program.replicas))
                program.output_gradients[index] = slot_for(value, layout, " gradient")
                self.add_term(value, layout, program.output_gradients[index])
        live = self.live_steps()
        needs = [need for step in live for i, need in enumerate(self.gathers[step]) if need and saves(step, i)]
        gatherer, buckets = Gatherer(self.tasks, needs, self.cast, self.blocks), Buckets(self.tasks)
        waiting = Counter(step.layer.operands[i].stored for step in live for i in step.layer.autograd.trained)
        # A parameter that an elementwise layer uses may get, as one term, the very tensor that another layer gets.
        elementwise = (step.layer for step in live if not (step.layer.rule.flops or step.layer.rule.two_pass))
        entangled = {value.stored for value in (*graph.outputs, *(v for x in elementwise for v in x.operands))}
        stores, ends = Stores(program, self.tasks, self.blocks), self.block_ends(live)
        for step in live:
            later = self.differentiate(step, gatherer)
            for index in step.layer.autograd.trained:
                value = step.layer.operands[index].stored
                waiting[value] -= 1
                if value.kind == "parameter" and waiting[value] == 0:
                    rule = step.layer.rule
                    # A kernel of its own made it, unless it is a bias that is as large as the result.
                    local = step.result_gradients[0].elements, step.operand_gradients[index].elements
                    fresh = (rule.flops or rule.two_pass) and local[0] != local[1] and value not in entangled
                    self.reduce(value, buckets, stores, may_alias=not fresh)
            # Beside a library's kernel, a region can end at no cost.
            for term in later if step.layer.fusible else ():
                self.add_term(*term)
            if step in ends:
                buckets.align()
                stores.align()
            for term in () if step.layer.fusible else later:
                self.add_term(*term)
        for value in dict.fromkeys(value.stored for value in list(self.terms) if value.kind == "parameter"):
            self.reduce(value, buckets, stores, may_alias=True)
        for value in graph.inputs:
            if value in self.terms:
                program.gradients[value] = self.gradient(value, self.home(value))
        buckets.flush()
        stores.flush()
        program.backward = transfers.send_early(self.tasks, self.urgent)

    def live_steps(self) -> list[Placed]:
        """Those that a gradient reaches, last first."""
        reached, live = set(self.terms), []
        for step in reversed(self.steps):
            layer = step.layer
            if any(layer.results[index] in reached for index in layer.autograd.outputs):
                live.append(step)
                reached.update(layer.operands[index] for index in layer.autograd.trained)
        return live

    def block_ends(self, live: list[Placed]) -> set[Placed]:
        """Where the parameters of one block give way to another's: at the layers' own edge, if there is one."""
        numbers, ends, block, since = block_numbers(self.program.source), set(), None, list[Placed]()
        for step in live:
            for name in [value.name for value in step.layer.operands if value.kind == "parameter"][:1]:
                if since and self.blocks.get(name) != block:
                    pairs = itertools.pairwise([*since, step])
                    edges = (a for a, b in pairs if numbers.get(a.layer) != numbers.get(b.layer))
                    ends.add(next(edges, since[0]) if since[0].layer.fusible else since[0])
                block, since = self.blocks.get(name), []
            since.append(step)
        return ends

    def differentiate(self, step: Placed, gatherer: Gatherer) -> list[tuple[Value, Layout, Slot]]:
        """Returns the terms that are yet to be added to gradients: all but the parameters'."""
        layer, forward, autograd = step.layer, self.forwards[step], step.layer.autograd
        seeds = tuple(index for index in autograd.outputs if layer.results[index] in self.terms)
        gradients = [self.gradient(layer.results[index], step.result_gradients[index]) for index in seeds]
        needs = self.gathers[step]
        saved = [gatherer.get(need) if (need := needs[i]) else forward.reads[i] for i in autograd.saved_operands]
        saved += [forward.writes[index] for index in autograd.saved_results]
        writes = []
        for index in autograd.trained:
            slot = slot_for(layer.operands[index], step.operand_gradients[index], " gradient")
            fits = slot.size_bytes == gradients[0].size_bytes or "joins" in layer.traits
            slot.view_of = gradients[0] if fits and "passes_gradient" in layer.traits else None
            writes.append(slot)
        self.tasks.append(Backward([forward.writes[-1], *saved, *gradients], writes, step, seeds))
        terms = [
            (layer.operands[i], step.operand_gradients[i], w) for i, w in zip(autograd.trained, writes, strict=True)
        ]
        for term in terms:
            if term[0].kind == "parameter":
                self.add_term(*term)
        return [term for term in terms if term[0].kind != "parameter"]

    def reduce(self, parameter: Value, buckets: Buckets, stores: Stores, may_alias: bool) -> None:
        """Sends a parameter's finished gradient to where the parameter is stored, as the mean over replicas."""
        values = [value for value in self.terms if value.stored is parameter]
        terms = [(value, layout, slot) for value in values for layout, slot in self.terms.pop(value).items()]
        routes = {layout: route(layout, self.stored(parameter), self.mesh) for _, layout, _ in terms}
        mean, scale = None, 1 / self.program.replicas
        if len(routes) == 1 and (hops := routes[terms[0][1]]) and hops[-1].kind == "all_reduce":
            mean, routes[terms[0][1]] = hops[-1], hops[:-1]
            scale = self.mesh.degree(mean.axes) / self.program.replicas
        as_it_is = len(terms) == 1 and scale == 1 and not any(routes.values())  # its store casts it and copies it
        by_layout: dict[Layout, list[Slot]] = {}
        for value, layout, slot in terms:
            form, copies = (value, False) if as_it_is else (parameter, may_alias)
            converted = slot_for(
                form, layout, " gradient", slot if (value, scale, copies) == (form, 1, False) else None
            )
            self.tasks.append(Convert([slot], [converted], form, scale, copies))
            by_layout.setdefault(layout, []).append(converted)
        arrived: list[Slot] = []

        def deliver(slot: Slot) -> None:
            arrived.append(slot)
            if len(arrived) == len(by_layout):
                stores.add(parameter, self.add(arrived), mean)

        for layout, slots in by_layout.items():
            buckets.add(Parcel(parameter, self.add(slots), routes[layout], deliver))


def saves(step: Placed, operand: int) -> bool:
    return operand in step.layer.autograd.saved_operands
