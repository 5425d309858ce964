"""Buffers on DDP's timing.

A forward starts from rank 0's buffers, unless the one before it ran under `no_sync` or without gradients. It then
updates its own replica's, and those are what a rank sees between calls.
"""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from layerwise import _torch
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.shards import as_bytes, from_rank_0

LARGEST_PACKED_BYTES = 2**20  # a larger buffer travels alone, without a copy
ALIGNMENT_BYTES = 16


def travels(buffer: Tensor) -> bool:
    """An expanded one cannot be written to."""
    return buffer.layout is torch.strided and bool(buffer.numel()) and not _torch.overlaps_itself(buffer)


class Packed:
    """One run of bytes, with room for each of some small buffers."""

    def __init__(self, buffers: Sequence[Tensor], device: torch.device) -> None:
        sizes = [-(-buffer.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for buffer in buffers]
        with torch.inference_mode(False):
            self.flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
            pieces = zip(self.flat.split(sizes), buffers, strict=True)
            self.views = [piece[: b.nbytes].view(b.dtype).view(b.shape) for piece, b in pieces]
        self.groups = [[i for i, b in enumerate(buffers) if b.dtype == dtype] for dtype in {b.dtype for b in buffers}]

    def read(self, buffers: Sequence[Tensor]) -> None:
        for group in self.groups:
            _torch.copy_all([self.views[i] for i in group], [buffers[i] for i in group])

    def write(self, buffers: Sequence[Tensor]) -> None:
        with _torch.versions_kept(buffers):  # a forward that awaits its backward may have saved them
            for group in self.groups:
                _torch.copy_all([buffers[i] for i in group], [self.views[i] for i in group])


class Buffers:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.broadcasts = self._due = True  # the first is DDP's `broadcast_buffers`
        self.updated: set[str] = set()  # by a program, each replica in its own way, since they were last alike
        self._given: Sequence[Tensor] = ()
        self._forms: list[object] = []
        self._small: list[Tensor] = []
        self._large: list[Tensor] = []
        self._first = self._own = Packed((), ranks.device)  # rank 0's as last sent, and this rank's at that time
        self._remembers = False

    @property
    def due(self) -> bool:
        """Whether the next forward starts from rank 0's."""
        return self.broadcasts and self._due

    @due.setter
    def due(self, value: bool) -> None:
        self._due = value

    def _arrange(self, buffers: Sequence[Tensor]) -> None:
        if buffers is not self._given:
            moving = list(filter(travels, buffers))
            self._given, self._large = buffers, [b for b in moving if b.nbytes > LARGEST_PACKED_BYTES]
            self._small = [b for b in moving if b.nbytes <= LARGEST_PACKED_BYTES]
            if (forms := [(b.shape, b.dtype) for b in self._small]) != self._forms:
                self._forms, self._remembers = list(forms), False
                self._first, self._own = (Packed(self._small, self.ranks.device) for _ in range(2))

    @torch.inference_mode()
    def share(self, buffers: Sequence[Tensor]) -> None:
        """Gives every rank rank 0's. Collective."""
        self._arrange(buffers)
        self.updated, self._remembers = set(), False
        if self._small:
            self._send_small()
            if self.ranks.rank:
                self._first.write(self._small)
        with _torch.versions_kept(self._large):
            for buffer in self._large:
                from_rank_0(buffer, self.ranks)

    def _send_small(self) -> None:
        if self.ranks.rank == 0:
            self._first.read(self._small)
        dist.broadcast(self._first.flat, 0)

    @torch.inference_mode()
    def remember(self, buffers: Sequence[Tensor]) -> None:
        """After a forward that may have changed them: rank 0's, for `recall`. Collective."""
        self._arrange(buffers)
        if self._small:
            self._send_small()
            if self.ranks.rank:
                self._own.read(self._small)
            self._remembers = True

    @torch.inference_mode()
    def recall(self, buffers: Sequence[Tensor]) -> None:
        """Rank 0's as the last forward left them, in place of those that the loop has not changed since."""
        self._arrange(buffers)
        if self._remembers:
            with _torch.versions_kept(self._small):
                for buffer, own, first in zip(self._small, self._own.views, self._first.views, strict=True):
                    buffer.copy_(torch.where(((buffer == own) | (own != own)).all(), first, buffer))

    def apart(self, module: nn.Module) -> frozenset[str]:
        """The buffers that may differ by replica in a forward that does not start from rank 0's. Collective."""
        others = {name: buffer for name, buffer in module.named_buffers() if name not in self.updated}
        world = self.ranks.world
        if not others or len(set(world.agree("a forward call", (checksum(list(others.values())),)))) == 1:
            return frozenset(self.updated)
        rows = world.exchange("a forward call", {name: checksum([buffer]) for name, buffer in others.items()})
        return frozenset(self.updated).union(name for name in others if len({row.get(name) for row in rows}) > 1)


def checksum(tensors: Sequence[Tensor]) -> int:
    """Of the shapes and the exact bytes, and of their order to within a row of 1,021."""
    if not tensors:
        return 0
    sums = []
    small = [as_bytes(t.detach().to_dense().contiguous()) for t in tensors if t.numel() < 1021]
    large = (as_bytes(t.detach().to_dense().contiguous()) for t in tensors if t.numel() >= 1021)
    for data in large:
        whole = len(data) - len(data) % 1021
        rows = data[:whole].view(-1, 1021)
        sums += [rows.sum(0, dtype=torch.uint8), rows.sum(1, dtype=torch.uint8), data[whole:]]
    text = repr([tuple(t.shape) for t in tensors]).encode() + torch.cat([*sums, *small]).cpu().numpy().tobytes()
    return zlib.crc32(text) << 30 ^ zlib.adler32(text)
