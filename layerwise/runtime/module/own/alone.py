"""Buffers for an evaluation under a data plan, which any rank may make alone.

If all ranks evaluate, DDP gives them rank 0's buffers. But no rank can know whether the others will come, so there is
no collective: rank 0 leaves its buffers in the job's store and goes on, and the others wait a while for them. If none
come, they use what rank 0 had after the last forward. Should that turn out wrong, rank 0 raises an error.
"""

import contextlib
import itertools
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from layerwise.errors import LayerwiseError
from layerwise.runtime.module.own.buffers import Buffers, Packed, checksum, travels
from layerwise.runtime.ranks.agreement import World

PATIENCE_SECONDS = 5.0
POLL_SECONDS = 0.002
PIECE_BYTES = 2**22  # torch's TCP store takes 8 MiB a value

_counts: "weakref.WeakKeyDictionary[World, Iterator[int]]" = weakref.WeakKeyDictionary()


def new_name(world: World) -> str:
    """The same on all ranks, which parallelize their models in one order."""
    return str(next(_counts.setdefault(world, itertools.count())))


class Noticeboard:
    def __init__(self, name: str, buffers: Buffers) -> None:
        self.name, self.buffers = name, buffers
        self.calls = 0  # that all ranks have made together
        self._copies = itertools.count()
        self._posted: list[str] = []

    def name_for_a_copy(self) -> str:
        return f"{self.name}.{next(self._copies)}"

    @torch.inference_mode()
    def share(self, buffers: Sequence[Tensor]) -> None:
        if moving := list(filter(travels, buffers)):
            assert dist.group.WORLD is not None
            store, key = dist.group.WORLD.get_group_store(), f"layerwise/buffers/{self.name}/{self.calls}"
            packed = Packed(moving, torch.device("cpu"))
            pieces = {f"{key}/{index}": piece for index, piece in enumerate(packed.flat.split(PIECE_BYTES))}
            if self.buffers.ranks.rank == 0:
                packed.read(moving)
                self._post(store, key, pieces, checksum(moving))
            elif self._arrives(store, key, buffers, moving):
                for name, piece in pieces.items():
                    piece.numpy()[:] = np.frombuffer(store.get(name), np.uint8)
                packed.write(moving)

    def _post(self, store: Any, key: str, pieces: dict[str, Tensor], mine: int) -> None:
        for name in self._posted:  # a call of all ranks lies between, so they have been read
            with contextlib.suppress(RuntimeError):
                store.delete_key(name)
        self._posted = [key, *pieces]
        for name, piece in pieces.items():
            store.set(name, piece.numpy().tobytes())
        store.set(key, "")
        if store.check([f"{key}/assumed"]) and set(map(int, store.get(f"{key}/assumed").split())) != {mine}:
            raise LayerwiseError(
                f"Another rank began to evaluate over {PATIENCE_SECONDS:g} s before rank 0, whose buffers have changed "
                "since the last forward, and so used other buffers. Call `dist.barrier()` before evaluating."
            )

    def _arrives(self, store: Any, key: str, buffers: Sequence[Tensor], moving: list[Tensor]) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not store.check([key]):
            if time.monotonic() > deadline:
                self.buffers.recall(buffers)
                store.append(f"{key}/assumed", f"{checksum(moving)} ")
                return bool(store.check([key]))
            time.sleep(POLL_SECONDS)
        return True
