"""Reduces the whole gradients that eager code gives split parameters into their shards, a bucket at a time."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from layerwise.program.transfers import BUCKET_BYTES
from layerwise.runtime.eager.gathers import forms_of
from layerwise.runtime.eager.shipment import Itinerary, Shipment
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.tensor import SplitTensor, local, wrap_like

MOST_ITINERARIES = 1024


class Reduction:
    """One bucket fills while the one before it travels. A rank without some gradient sends zeros for it."""

    def __init__(self, parameters: Sequence[SplitTensor], ranks: Ranks) -> None:
        self.ranks, self.parameters = ranks, {parameter.sharding.number: parameter for parameter in parameters}
        self._waiting: dict[int, Tensor] = {}
        self._waiting_bytes = 0
        self._sent: tuple[list[SplitTensor], Shipment] | None = None
        self._itineraries: dict[Hashable, Itinerary] = {}

    @property
    def is_full(self) -> bool:
        return self._waiting_bytes >= BUCKET_BYTES

    def add(self, number: int, gradient: Tensor) -> None:
        """This rank's own."""
        gradient, before = gradient.detach().to_dense(), self._waiting.get(number)
        self._waiting[number] = gradient if before is None else before + gradient
        self._waiting_bytes += gradient.nbytes * (before is None)

    def send(self) -> list[SplitTensor]:
        """Collective. Returns the parameters that any rank had a gradient for."""
        numbers = sorted(set().union(*self.ranks.world.exchange("a bucket of gradients", list(self._waiting))))
        parameters = [self.parameters[number] for number in numbers]
        self.finish()
        if parameters:
            gradients = [self._take(parameter) for parameter in parameters]
            self._sent, self._waiting_bytes = (parameters, Shipment(self._itinerary(parameters), gradients)), 0
        return parameters

    @torch.no_grad()
    def finish(self) -> None:
        """Collective. Adds the bucket that is on its way to the parameters' `.grad`."""
        sent, self._sent = self._sent, None
        for parameter, total in zip(sent[0], sent[1].finish(), strict=True) if sent else ():
            if parameter.grad is None:
                parameter.grad = wrap_like(parameter, total / self.ranks.world.size)
            else:
                local(parameter.grad).add_(total, alpha=1 / self.ranks.world.size)

    def abandon(self) -> None:
        """After an error in backward."""
        if self._sent is not None:
            self._sent[1].discard()
        self._waiting, self._waiting_bytes, self._sent = {}, 0, None

    def _take(self, parameter: SplitTensor) -> Tensor:
        gradient = self._waiting.pop(parameter.sharding.number, None)
        return local(parameter).new_zeros(()).expand(parameter.shape) if gradient is None else gradient

    def _itinerary(self, parameters: list[SplitTensor]) -> Itinerary:
        key = *(parameter.sharding.number for parameter in parameters), *forms_of(parameters)
        if key not in self._itineraries:
            if len(self._itineraries) >= MOST_ITINERARIES:
                self._itineraries.clear()
            self._itineraries[key] = Itinerary(parameters, self.ranks, gathers=False)
        return self._itineraries[key]
