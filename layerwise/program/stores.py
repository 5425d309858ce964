"""Emits the tasks that put finished gradients into the model's buffers, a bucket at a time.

    gradient ─ store ─▶ the model's bucket ─ mean over the ranks that hold copies, in place

A store overwrites the bucket or adds to it, so an earlier micro-batch's gradients take no memory of their own. The
mean does no harm to what is a mean already, so `no_sync` only has to skip it.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from layerwise.graph.ir import Value
from layerwise.program.routes import Hop
from layerwise.program.tasks import Mean, Move, Program, Slot, Store, Task
from layerwise.program.transfers import BUCKET_BYTES, FIRST_BUCKET_BYTES, ends_with_block

# Of all gradients, what one of equal blocks may keep for a single store. Each store ends a region.
BLOCK_SHARE = 1 / 12


class Finished(NamedTuple):
    parameter: Value
    slot: Slot
    mean: Hop | None  # the all-reduce that it still needs


class Stores:
    def __init__(self, program: Program, tasks: list[Task], blocks: Mapping[str, Hashable]) -> None:
        self.program, self.tasks = program, tasks
        self.open: dict[Hashable, list[Finished]] = {}
        self.link_started = False
        self.block_bytes: Counter[Hashable] = Counter()  # since the last block's edge
        self.blocks = blocks
        parameters = program.source.with_copies(program.graph.parameters)
        trained_bytes = sum(program.given[value].size_bytes for value in parameters if value.differentiable)
        self.block_limit_bytes = max(BUCKET_BYTES, BLOCK_SHARE * trained_bytes)

    def add(self, parameter: Value, slot: Slot, mean: Hop | None = None) -> None:
        key = mean and mean.axes, parameter.dtype
        self.open.setdefault(key, []).append(Finished(parameter, slot, mean))
        self.block_bytes[key] += self.program.given[parameter].size_bytes
        limit_bytes = BUCKET_BYTES if self.blocks.get(parameter.name) is None else self.block_limit_bytes
        if self._size_bytes(key) >= (FIRST_BUCKET_BYTES if mean and not self.link_started else limit_bytes):
            self._close(key)

    def align(self) -> None:
        """At a block's edge."""
        for key in [key for key in self.open if ends_with_block(self._size_bytes(key), self.block_bytes[key])]:
            self._close(key)
        self.block_bytes.clear()

    def flush(self) -> None:
        for key in list(self.open):
            self._close(key)

    def _size_bytes(self, key: Hashable) -> int:
        return sum(self.program.given[each.parameter].size_bytes for each in self.open[key])

    def _close(self, key: Hashable) -> None:
        size_bytes, members = self._size_bytes(key), self.open.pop(key)
        parameters = [each.parameter for each in members]
        bucket = Slot(f"{parameters[0].name} bucket", size_bytes, resident=True)
        self.tasks.append(Store([each.slot for each in members], [bucket], parameters))
        if moves := [Move(each.parameter, each.mean) for each in members if each.mean]:
            self.tasks.append(Mean([bucket], [Slot(bucket.name, size_bytes, view_of=bucket)], moves))
            self.link_started = True
        self.program.gradients.update(dict.fromkeys(parameters, self.tasks[-1].writes[0]))
