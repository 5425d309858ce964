"""Averages whole parameters' gradients while eager code's backward is still running, as DDP does.

Every rank starts the same buckets in the same order, which is that of rank 0's last backward, so the ranks need not
ask each other. A bucket starts once its gradients have come, or else at the end. It is averaged in place.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from layerwise.program.transfers import BUCKET_BYTES, FIRST_BUCKET_BYTES
from layerwise.runtime.ranks.agreement import World
from layerwise.runtime.ranks.exchange import as_real


class EarlyMeans:
    def __init__(self, world: World, name: str) -> None:
        self.world, self.name = world, name
        self.come: dict[int, None] = {}  # the parameters' ids, in the order in which their gradients came
        self.sent: set[int] = set()
        self.made: set[int] = set()  # those of them that had no gradient here, and so got zeros
        self._order: list[list[Tensor]] = []
        self._group: dist.ProcessGroup | None = None  # its own, since the ranks start buckets at different points
        self._waiting: deque[list[Tensor]] = deque()
        self._flying: list[tuple[Any, Tensor, list[Tensor]]] = []  # with the gradients that `flat` is a copy of

    def learn(self, parameters: Sequence[Tensor]) -> None:
        """Collective. The order for the next backward."""
        self._order, size_bytes = [], 0
        for parameter in parameters if sum(each.nbytes for each in parameters) > BUCKET_BYTES else ():
            if not self._order or size_bytes >= BUCKET_BYTES:
                self._order.append([])
                size_bytes = 0
            self._order[-1].append(parameter)
            size_bytes += parameter.nbytes
        if self._order and self._group is None:
            self._group = self.world.split(list(range(self.world.size)), f"means of {self.name}")

    def begin(self) -> None:
        self.reset()
        self._waiting += self._order

    def reset(self) -> None:
        self._flying, self.come, self.sent, self.made, self._waiting = [], {}, set(), set(), deque()

    def comes(self, key: int) -> None:
        """A gradient is about to be added to `.grad`, and the one before it has been."""
        self.before_adding([key])
        while self._waiting and all(id(parameter) in self.come for parameter in self._waiting[0]):
            self._start(self._waiting.popleft())
        self.before_adding([key])
        self.come.pop(key, None)
        self.come[key] = None

    def before_adding(self, keys: Iterable[int]) -> None:
        """A gradient that grows after its mean, as in a backward nested in this one, must be averaged again."""
        if again := self.sent.intersection(keys):
            self.wait()
            self.sent -= again

    def finish(self) -> None:
        while self._waiting:
            self._start(self._waiting.popleft())
        self.wait()

    @torch.no_grad()
    def wait(self) -> None:
        for work, flat, gradients in self._flying:
            work.wait()
            for gradient, piece in zip(
                gradients, flat.split([g.numel() for g in gradients]) if gradients else (), strict=True
            ):
                gradient.copy_(piece)
        self._flying = []

    @torch.no_grad()
    def _start(self, parameters: list[Tensor]) -> None:
        small: dict[torch.dtype, list[Tensor]] = {}
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                self.made.add(id(parameter))
            if gradient is None or gradient.is_sparse or gradient.stride() != parameter.stride():
                parameter.grad = torch.zeros_like(parameter).add_(0 if gradient is None else gradient)
            flat = parameter.grad.as_strided((parameter.numel(),), (1,))  # type: ignore[union-attr]
            if flat.nbytes < FIRST_BUCKET_BYTES:
                small.setdefault(flat.dtype, []).append(flat)
            else:
                self._send(flat, [])
            self.sent.add(id(parameter))
        for gradients in small.values():
            self._send(torch.cat(gradients), gradients)

    def _send(self, flat: Tensor, gradients: list[Tensor]) -> None:
        work = dist.all_reduce(as_real(flat).div_(self.world.size), group=self._group, async_op=True)
        self._flying.append((work, flat, gradients))
