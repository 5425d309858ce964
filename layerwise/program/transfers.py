"""Emits the tasks that move tensors between layouts, alone or many to a collective."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from layerwise.graph.ir import Value
from layerwise.graph.layout import Layout
from layerwise.mesh import Mesh
from layerwise.program.routes import Hop, route
from layerwise.program.tasks import Collective, Move, Pack, Slot, Task, Unpack, slot_for

BUCKET_BYTES = 25 * 2**20  # DDP's
FIRST_BUCKET_BYTES = 2**20  # small, so that the link starts early
IN_FLIGHT = 2  # buckets whose send buffers may be alive at once


def ends_with_block(size_bytes: float, block_bytes: float) -> bool:
    """Whether an open bucket closes at a block's edge, so that equal blocks have equal buckets.

    Small blocks share one, for as long as another fits in.
    """
    return 2 * block_bytes > BUCKET_BYTES or size_bytes + block_bytes > BUCKET_BYTES


def bundle_key(move: Move) -> Hashable:
    return move.hop.kind, move.hop.axes, move.value.dtype


def start(tasks: list[Task], moves: list[Move], sources: list[Slot]) -> Unpack:
    """Appends the sending half of one collective. Returns the other half, for the caller to place."""
    kind, name = moves[0].hop.kind, moves[0].value.name
    if kind == "local":
        return Unpack(sources, [slot_for(value, hop.target, " moved") for value, hop in moves], moves)
    collective = Collective([], [], moves)
    size = int(collective.size_bytes)
    piece = sum(slot_for(value, hop.source if kind == "all_gather" else hop.target).size_bytes for value, hop in moves)
    sent = Slot(f"{name} sent", min(piece, size) if kind == "all_gather" else size)
    received = Slot(f"{name} received", min(piece, size) if kind == "reduce_scatter" else size)
    received.view_of = sent if kind == "all_reduce" else None
    collective.reads, collective.writes = [sent], [received]
    tasks += [Pack(sources, [sent], moves), collective]
    view_of = received if kind in ("all_reduce", "reduce_scatter") else None
    targets = [slot_for(value, hop.target, " moved", view_of) for value, hop in moves]
    return Unpack([received, *(sources if kind == "all_to_all" else [])], targets, moves)


def move(tasks: list[Task], value: Value, slot: Slot, source: Layout, target: Layout, mesh: Mesh) -> Slot:
    for hop in route(source, target, mesh):
        tasks.append(start(tasks, [Move(value, hop)], [slot]))
        slot = tasks[-1].writes[0]
    return slot


@dataclass
class Parcel:
    """A tensor on its way through buckets."""

    value: Value
    slot: Slot
    hops: Sequence[Hop]
    deliver: Callable[[Slot], None]


class Buckets:
    """Collects tensors that nothing waits for, and sends them when a bucket is full."""

    def __init__(self, tasks: list[Task], first_bytes: int = FIRST_BUCKET_BYTES) -> None:
        self.tasks, self.limit_bytes = tasks, first_bytes
        self.open: dict[Hashable, list[Parcel]] = {}
        self.block_bytes: Counter[Hashable] = Counter()  # since the last block's edge
        self.sent: deque[tuple[Unpack, list[Parcel]]] = deque()
        self.final: list[tuple[Unpack, list[Parcel]]] = []  # all-reduces hold no extra memory, so they wait

    def add(self, parcel: Parcel) -> None:
        if not parcel.hops:
            parcel.deliver(parcel.slot)
            return
        hop = parcel.hops[0]
        key = bundle_key(Move(parcel.value, hop)), hop.kind == "all_reduce" and len(parcel.hops) == 1
        bucket = self.open.setdefault(key, [])
        bucket.append(parcel)
        self.block_bytes[key] += parcel.slot.size_bytes
        if hop.kind == "local" or sum(p.slot.size_bytes for p in bucket) >= self.limit_bytes:
            self._send(key)

    def align(self) -> None:
        """At a block's edge."""
        block_bytes, self.block_bytes = self.block_bytes, Counter()
        for key in list(self.open):
            if key in self.open and ends_with_block(sum(p.slot.size_bytes for p in self.open[key]), block_bytes[key]):
                self._send(key)

    def flush(self) -> None:
        while self.open or self.sent:
            if self.open:
                self._send(next(iter(self.open)))
            else:
                self._receive(*self.sent.popleft())
        for unpack, parcels in self.final:
            self._receive(unpack, parcels)

    def _send(self, key: Hashable) -> None:
        parcels = self.open.pop(key)
        moves = [Move(p.value, p.hops[0]) for p in parcels]
        final = moves[0].hop.kind == "all_reduce" and len(parcels[0].hops) == 1
        unpack = start(self.tasks, moves, [p.slot for p in parcels])
        if unpack.kind == "local":
            self._receive(unpack, parcels)
            return
        self.limit_bytes = BUCKET_BYTES
        (self.final if final else self.sent).append((unpack, parcels))
        while len(self.sent) > IN_FLIGHT:
            self._receive(*self.sent.popleft())

    def _receive(self, unpack: Unpack, parcels: list[Parcel]) -> None:
        self.tasks.append(unpack)
        for parcel, slot in zip(parcels, unpack.writes, strict=True):
            parcel.slot, parcel.hops = slot, parcel.hops[1:]
            self.add(parcel)


class Gatherer:
    """Brings stored parameters into the layouts that layers need, a bucket ahead of their use."""

    def __init__(
        self, tasks: list[Task], needs: Sequence[Move], source: Callable[[Value], Slot], blocks: Mapping[str, Hashable]
    ) -> None:
        self.tasks, self.source = tasks, source
        self.buckets: list[list[Move]] = []
        self.bucket_of: dict[Move, int] = {}
        size_bytes, block, block_bytes = float(BUCKET_BYTES), None, 0
        for need in dict.fromkeys(needs):
            is_full = size_bytes >= (BUCKET_BYTES if len(self.buckets) != 1 else FIRST_BUCKET_BYTES)
            at_edge, block = blocks.get(need.value.name) != block, blocks.get(need.value.name)
            if is_full or (at_edge and ends_with_block(size_bytes, block_bytes)):
                self.buckets.append([])
                size_bytes = 0
            self.buckets[-1].append(need)
            self.bucket_of[need] = len(self.buckets) - 1
            need_bytes = need.hop.target.elements * need.value.dtype.itemsize
            size_bytes, block_bytes = size_bytes + need_bytes, need_bytes + block_bytes * (not at_edge)
        self.started: list[list[Unpack]] = []
        self.arrived: dict[Move, Slot] = {}

    def get(self, need: Move) -> Slot:
        if need not in self.arrived:
            index = self.bucket_of[need]
            for bucket in self.buckets[len(self.started) : index + 2]:
                bundles: dict[Hashable, list[Move]] = {}
                for member in bucket:
                    bundles.setdefault(bundle_key(member), []).append(member)
                self.started.append([start(self.tasks, m, [self.source(v) for v, _ in m]) for m in bundles.values()])
            for unpack in self.started[index]:
                self.tasks.append(unpack)
                self.arrived.update(zip(unpack.moves, unpack.writes, strict=True))
        return self.arrived[need]


def send_early(tasks: list[Task], own: set[Task]) -> list[Task]:
    """Moves each pack in `own`, with its collective, up to the task that writes what it sends."""
    after: dict[Task | None, list[Task]] = {}
    writer: dict[Slot, Task] = {}
    rest = []
    for task in tasks:
        if task in own:
            (source,) = task.reads
            anchor = writer.get(source)
            after.setdefault(anchor, []).append(task)
            if anchor is not None:
                writer[task.writes[0]] = anchor
        else:
            rest.append(task)
            writer.update(dict.fromkeys(task.writes, task))
    return [*after.get(None, []), *(each for task in rest for each in (task, *after.get(task, [])))]
