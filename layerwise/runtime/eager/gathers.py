"""Gathers split parameters for eager code, a module's at a time, with those that came next last time on their way."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from layerwise.program.transfers import FIRST_BUCKET_BYTES
from layerwise.runtime.eager.shipment import Itinerary, Shipment
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.tensor import SplitTensor, local, split_parameters

MOST_REMEMBERED = 2**16


def units_of(module: nn.Module) -> list[list[SplitTensor]]:
    """The cut parameters that travel together: one of a module's, and the small ones after it, such as its bias."""
    units: list[list[SplitTensor]] = []
    owner, added_bytes = None, 0
    for name, parameter in split_parameters(module).items():
        if parameter.sharding.is_cut:
            added_bytes += parameter.numel() * parameter.element_size()
            if name.rpartition(".")[0] != owner or added_bytes > FIRST_BUCKET_BYTES:
                owner, added_bytes = name.rpartition(".")[0], 0
                units.append([])
            units[-1].append(parameter)
    return units


class Gathers:
    """Every rank takes part in every gather, so all have the same history and the same unit on its way."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self.ranks, self.units = ranks, units_of(module)
        self.unit_of = {p.sharding.number: index for index, unit in enumerate(self.units) for p in unit}
        self.held: dict[int, Tensor] = {}  # by the parameters' numbers: the last unit that this rank asked for
        self._ahead: tuple[int, Shipment] | None = None
        self._latest = -1, -1
        self._next: dict[tuple[int, int], int] = {}  # two units tell a forward from a backward
        self._itineraries: dict[int, tuple[list[Any], Itinerary]] = {}

    def gather(self, unit: int, wanted: bool) -> None:
        """Collective."""
        if wanted:
            self.held = {}
        if self._ahead is not None and self._ahead[0] == unit:
            shipment, self._ahead = self._ahead[1], None
        else:
            self._drop_ahead()
            shipment = self._start(unit)
        if len(self._next) > MOST_REMEMBERED:
            self._next.clear()
        self._next[self._latest] = unit
        self._latest = self._latest[1], unit
        if wanted:
            self.held = dict(zip((p.sharding.number for p in self.units[unit]), shipment.finish(), strict=True))
        else:
            shipment.discard()
        del shipment
        if (following := self._next.get(self._latest)) is not None:
            self._ahead = following, self._start(following)

    def forget(self) -> None:
        """At the end of a pass, and around a write."""
        self._drop_ahead()
        self.held, self._latest = {}, (-1, -1)

    def _drop_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead[1].discard()

    def _start(self, unit: int) -> Shipment:
        parameters = self.units[unit]
        if self._itineraries.get(unit, [None])[0] != forms_of(parameters):
            self._itineraries[unit] = forms_of(parameters), Itinerary(parameters, self.ranks, gathers=True)
        return Shipment(self._itineraries[unit][1], list(map(local, parameters)))


def forms_of(parameters: Sequence[Tensor]) -> list[Any]:
    """What `Module.to` may change."""
    return [(parameter.dtype, parameter.stride()) for parameter in parameters]
