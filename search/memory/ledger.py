"""The memory and time that each choice of keeping, recomputing and offloading leads to, kept up to date cheaply.

Positions are indices of backward tasks. A kept tensor is in memory from position 0 to its last use, any
other only from its first. Recomputing a tensor uses its parents at that position too.
"""

import heapq
from dataclasses import dataclass, field

import numpy as np

from layerwise.cost_model.simulate import constants
from layerwise.cost_model.simulate.simulator import Simulator, lifetimes
from layerwise.cost_model.simulate.timing import fuses, is_view
from layerwise.graph.ir import Layer
from layerwise.program.saved import Fate, Origins
from layerwise.program.tasks import Collective, Compute, Program, Slot

LEAST_OFFLOAD_BYTES = 2**20

State = Fate | None  # None keeps it


@dataclass(eq=False)
class Item:
    """A tensor of the forward that backward needs, itself or to recompute another."""

    slot: Slot
    name: str
    parents: list[int] | None  # None if it cannot be recomputed
    seconds: float  # to recompute
    made_seconds: float  # when the forward is done with it
    can_offload: bool  # and is large enough for that to pay
    cheap: bool  # elementwise
    widens: bool = False  # under fusion, a cast to a larger type, which a fused reader makes for itself
    written: bool = False  # a layer that is not elementwise reads it, so it is in memory anyway
    whole: bool = False  # a library's backward kernel reads it
    feeds_convolution: bool = False
    normalised: bool = False  # its recipe needs a normalisation's input and statistics
    checkpoint: int = 0
    uses: list[int] = field(default_factory=list)

    @property
    def passing(self) -> bool:
        """Only ever a step on the way to another."""
        return self.cheap and not self.uses

    @property
    def fleeting(self) -> bool:
        """Whether recomputing it takes neither time nor memory."""
        return self.widens and not (self.whole or self.written)

    @property
    def size_bytes(self) -> int:
        return self.slot.size_bytes


def grows(layer: Layer) -> bool:
    return layer.results[0].size_bytes > layer.operands[0].size_bytes


def items_of(program: Program, simulator: Simulator) -> list[Item]:
    """In the order in which they are made."""
    origins, timing = Origins(program), simulator.timing
    seconds, _ = timing.of(program)
    items: list[Item] = []
    number: dict[Slot, int] = {}
    now = 0.0
    for task in program.forward:
        now += seconds[task] * (not isinstance(task, Collective))
        layer = task.placed.layer if isinstance(task, Compute) else None
        for slot in (origins.root(read) for read in task.reads):
            if slot in number and not is_view(task):
                item = items[number[slot]]
                item.made_seconds = now
                item.written |= not (fuses(task) and (layer is None or layer.rule.cheap or item.widens))
                item.feeds_convolution |= layer is not None and layer.is_convolution
        for slot in task.writes:
            if origins.root(slot) is slot and not origins.is_context(slot) and slot.view_of is None:
                recipe = origins.recipe(slot)
                roots = dict.fromkeys(origins.root(read) for read in recipe.reads) if recipe else {}
                parents = [number[root] for root in roots if root in number] if recipe else None
                cheap = layer is None or layer.rule.cheap or (layer.rule.replay is not None and recipe is not None)
                cost = timing.alone(recipe) if recipe else 0
                number[slot] = len(items)
                can_offload = origins.can_offload(slot) and slot.size_bytes >= LEAST_OFFLOAD_BYTES
                items.append(Item(slot, origins.names[slot], parents, cost, now, can_offload, cheap))
                items[-1].normalised = cheap and layer is not None and not layer.rule.cheap
                items[-1].widens = timing.fused and layer is not None and "casts" in layer.traits and grows(layer)
                items[-1].checkpoint = layer.checkpoint if layer else 0
    for position, task in enumerate(program.backward):
        for slot in (origins.root(read) for read in task.reads):
            if slot in number:
                items[number[slot]].uses.append(position)
                items[number[slot]].whole |= not fuses(task)
    for item in items:
        if item.fleeting:
            item.seconds = 0
        elif timing.fused and item.cheap:  # joins the kernel that uses it: at most it and its operands move
            passes = constants.FUSED_REPLAY_PASSES[not item.uses]
            item.seconds = passes * item.size_bytes / timing.compute.bytes_per_second
    return items


class Ledger:
    def __init__(self, program: Program, simulator: Simulator, items: list[Item], states: list[State]) -> None:
        self.items, self.host_rate = items, simulator.cluster.device.host_bytes_per_second
        self.device_rate = simulator.timing.compute.bytes_per_second
        seconds, absent = simulator.timing.of(program)
        _, memory = simulator.memory(program, absent)
        turn, spans = len(program.forward), lifetimes(program, absent)
        self.base = memory[turn:].astype(np.float64)
        for item in items:
            self.base[: max(spans.get(item.slot, (0, 0))[1] + 1 - turn, 0)] -= item.size_bytes
        self.clock = np.cumsum([0, *(seconds[task] * (not isinstance(task, Collective)) for task in program.backward)])
        self.forward_seconds = max((item.made_seconds for item in items), default=0)
        self.memory = self.base.copy()
        self.states = list(states)
        self.children: list[list[int]] = [[] for _ in items]
        for index, item in enumerate(items):
            for parent in item.parents or ():
                self.children[parent].append(index)
        self.rebuilt: list[frozenset[int]] = [frozenset()] * len(items)  # the positions at which it is recomputed
        self.spans: list[tuple[int, int]] = [(0, 0)] * len(items)
        self.offloaded: dict[int, int] = {}  # with the position of the first use
        self.compute_seconds = 0.0
        self._update(list(range(len(items))))

    def set(self, index: int, state: State) -> State:
        """Returns the state that it had."""
        before, self.states[index] = self.states[index], state
        self._update([index])
        return before

    def set_all(self, states: list[State]) -> None:
        changed = [index for index, state in enumerate(states) if state != self.states[index]]
        self.states = list(states)
        self._update(changed)

    def needed(self, index: int) -> bool:
        return bool(self.items[index].uses) or any(self.rebuilt[child] for child in self.children[index])

    def takes_no_memory(self, index: int) -> bool:
        return self.items[index].fleeting and self.states[index] in ("recompute", "nested")

    def lead(self, index: int, position: int) -> int:
        """Where a prefetch starts, to arrive at `position`."""
        start = self.clock[position] - self.items[index].size_bytes / self.host_rate
        return max(int(np.searchsorted(self.clock, start, "right")) - 1, 0)

    def _update(self, indices: list[int]) -> None:
        heap = sorted(-index for index in indices)
        queued = set(indices)
        while heap:
            index = -heapq.heappop(heap)
            item, state = self.items[index], self.states[index]
            asked = frozenset().union(*(self.rebuilt[child] for child in self.children[index]))
            positions = [*item.uses, *asked]
            first, last = min(positions, default=0), max(positions, default=-1) + 1
            rebuilt: frozenset[int] = frozenset()
            self.offloaded.pop(index, None)
            if state == "nested":
                own = item.uses[0] if item.uses else len(self.memory)
                rebuilt = frozenset(p for p in (*asked, *item.uses[:1]) if p <= own)
                first, last = (own, last) if item.uses else (0, 0)
            elif state == "recompute":
                rebuilt = frozenset([first] if positions else [])
            elif state == "offload" and positions:
                self.offloaded[index], first = first, self.lead(index, first)
            else:
                first = 0
            if self.takes_no_memory(index):
                first, last = 0, 0
            if (first, last) != self.spans[index]:
                self.memory[slice(*self.spans[index])] -= item.size_bytes
                self.memory[first:last] += item.size_bytes
                self.spans[index] = first, last
            if rebuilt != self.rebuilt[index]:
                self.compute_seconds += (len(rebuilt) - len(self.rebuilt[index])) * item.seconds
                self.rebuilt[index] = rebuilt
                for parent in item.parents or ():
                    if parent not in queued:
                        queued.add(parent)
                        heapq.heappush(heap, -parent)

    def offload_seconds(self, index: int) -> float:
        """What an offload costs even when the link has room for it."""
        return constants.OFFLOAD_SECONDS + 2 * self.items[index].size_bytes / self.device_rate

    @property
    def host_bytes(self) -> int:
        return sum(self.items[index].size_bytes for index in self.offloaded)

    @property
    def seconds(self) -> float:
        """The time added. The link's stall is the most by which the copies due in any stretch outlast it."""
        if not self.offloaded:
            return self.compute_seconds
        items = self.items
        out = sorted((self.forward_seconds - items[i].made_seconds, items[i].size_bytes) for i in self.offloaded)
        back = sorted((self.clock[first], items[i].size_bytes) for i, first in self.offloaded.items())
        stalls = (
            max(0, (np.cumsum(queue[:, 1]) / self.host_rate - queue[:, 0]).max())
            for queue in map(np.array, (out, back))
        )
        return float(self.compute_seconds + sum(stalls) + sum(map(self.offload_seconds, self.offloaded)))

    def fates(self) -> dict[str, Fate]:
        return {
            self.items[i].name: state for i, state in enumerate(self.states) if state is not None and self.needed(i)
        }
