"""The memory of a model's CUDA graphs: a slot for each call that is waiting for its backward.

All graphs of a slot use the same memory, for inputs, activations and workspace alike, so a slot is as large as its
largest graph. It grows at its end, and the graphs that it has stay as they are.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.runtime.cuda.streams import MAIN
from layerwise.runtime.execute.bind import Call
from layerwise.runtime.ranks import lanes
from layerwise.runtime.ranks.groups import on_shutdown

MOST_SLOTS = 62  # the ranks tell each other of them in the bits of one integer
IDLE_CALLS = 1024  # after so many without it, a further slot gives its memory back


@contextlib.contextmanager
def on_the_capture_stream(device: torch.device) -> Iterator[None]:
    """Beginning a capture resets the random state that all graphs read, so no replay may run beside that."""
    own, outer = lanes.stream(device, MAIN, True), torch.cuda.current_stream(device)
    own.wait_stream(outer)
    with torch.cuda.stream(own), _torch.expandable():
        yield
    outer.wait_stream(own)


class Lease:
    """While one lives, its slot holds a call's activations."""


class PhaseGraph(NamedTuple):
    """One phase, with the memory where its tensors must be put and can be fetched."""

    replay: Callable[[], None]
    takes: Mapping[Any, Tensor]
    gives: Mapping[Any, Tensor]


class Captured:
    """A program's phases as graphs in one slot. One that stores gradients is there twice: to overwrite, and to add."""

    def __init__(self, source: object) -> None:
        self.source = source  # it holds the tensors outside the slot that the graphs use
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.phases: list[dict[bool, PhaseGraph]] = []
        self.communicates = False  # inside its graphs
        self.call: Call | None = None  # if its stores and means run between the graphs, and so can go by this
        on_shutdown(self.destroy)

    def run(self, index: int, taken: Mapping[Any, Tensor], adds: bool = False, sync: bool = True) -> dict[Any, Tensor]:
        """What it gives is copied out at once, so a later phase may have that memory."""
        return {key: tensor.clone() for key, tensor in self.lend(index, taken, adds, sync).items()}

    def lend(self, index: int, taken: Mapping[Any, Tensor], adds: bool, sync: bool) -> Mapping[Any, Tensor]:
        """What it gives lasts until the slot's next replay."""
        phase = self.phases[index].get(adds) or self.phases[index][False]
        if self.call is not None:
            self.call.storing, self.call.sync = "add" if adds else "over", sync
        for key, static in phase.takes.items():
            static.copy_(taken[key]) if key in taken else static.zero_()
        phase.replay()
        return phase.gives

    def destroy(self) -> None:
        """It does not wait for the GPU."""
        for graph in self.graphs:
            graph.reset()
        self.graphs, self.phases = [], []


@dataclass(eq=False)
class PoolSlot:
    handle: _torch.PoolHandle | None = None
    members: "weakref.WeakSet[Captured]" = field(default_factory=weakref.WeakSet)
    holder: "weakref.ref[Lease] | None" = None
    grown_bytes: int = 0
    wanted_at: int = -IDLE_CALLS  # the latest call that had it, or would have

    @property
    def size_bytes(self) -> int:
        return self.grown_bytes if self.members else 0

    def open(self) -> list[Captured]:
        """For a capture. Hold what this returns meanwhile, since torch forgets a pool with its last graph."""
        others = list(self.members)
        if not others:
            self.handle, self.grown_bytes = torch.cuda.graph_pool_handle(), 0
        return others

    def lease(self) -> Lease:
        self.holder = weakref.ref(lease := Lease())
        return lease

    def release(self) -> None:
        if self.members:
            torch.cuda.synchronize()
        for member in list(self.members):
            member.destroy()
        self.members.clear()


class Pool:
    """NCCL needs a collective to be captured on all ranks or on none, and replayed from that same capture. So a call
    takes the first slot that no rank has leased, and replays only what every rank has there."""

    def __init__(self) -> None:
        self.slots: list[PoolSlot] = []
        self.calls = 0
        self._taken = 0  # on any rank, when this call began

    @property
    def leased(self) -> int:
        """A bit for each slot."""
        return sum(1 << index for index, slot in enumerate(self.slots) if slot.holder and slot.holder())

    @property
    def size_bytes(self) -> int:
        return sum(slot.size_bytes for slot in self.slots)

    def settle(self, leased_anywhere: int) -> int | None:
        """Begins a call, and returns the index of its slot."""
        self.calls, self._taken = self.calls + 1, leased_anywhere
        for index, slot in enumerate(self.slots) if self.calls % IDLE_CALLS == 0 else ():
            if index and not self.was_wanted(index) and not leased_anywhere >> index & 1:
                slot.release()
        index = (~leased_anywhere & leased_anywhere + 1).bit_length() - 1
        self.slots += [PoolSlot() for _ in range(len(self.slots), min(index + 1, MOST_SLOTS))]
        return index if index < MOST_SLOTS else None

    def was_wanted(self, index: int) -> bool:
        return self.calls - self.slots[index].wanted_at < IDLE_CALLS

    def release(self, spared: int | None = None) -> None:
        """Destroys the graphs of the free slots. Their tapes remain, so they are quick to capture again."""
        spared = (self._taken if spared is None else spared) | self.leased
        for index, slot in enumerate(self.slots):
            if not spared >> index & 1:
                slot.release()
