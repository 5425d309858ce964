"""The time of a collective on one tier of links.

A collective takes `latency + transfer(bytes that one rank sends)`. Without measurements, latency is a launch
plus a number of hops, and transfer is linear. With them, both are read off the nearest measured curves.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, FailFast

from layerwise.cost_model.cluster.fields import LENIENT, Fields, Rate, Switch, Time, Words, fold, require, table_of
from layerwise.cost_model.simulate import constants
from layerwise.errors import LayerwiseError
from layerwise.schema import Mismatch, checked_as, number, whole

Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Array = NDArray[np.float64]
Size = TypeVar("Size", float, Array)

MAX_RANKS = 2**17
RankCount = Annotated[int, whole(1, MAX_RANKS), LENIENT]
_SMALL_BYTES = 2**16  # a curve that starts at or below this shows the latency itself
_FAR_BYTES = 1e24  # a last point, so that interpolation also extrapolates

# Whose curve stands in for a collective that was not measured, best first.
_STAND_INS: dict[str, tuple[Kind, ...]] = {
    "all_reduce": ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send"),
    "all_gather": ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send"),
    "reduce_scatter": ("reduce_scatter", "all_gather", "all_reduce", "all_to_all", "send"),
    "all_to_all": ("all_to_all", "all_gather", "reduce_scatter", "all_reduce", "send"),
    "send": ("send", "all_to_all", "all_gather", "reduce_scatter", "all_reduce"),
}


def parse_kind(name: str) -> Kind | None:
    """Also takes nccl-tests' spellings, such as `alltoall` and `sendrecv`."""
    letters = fold(name).replace("_", "").removesuffix("recv")
    return next((kind for kind in KINDS if kind.replace("_", "") == letters), None)


def bytes_sent(kind: str, size_bytes: Size, ranks: int) -> Size:
    """What each rank sends. As in nccl-tests, `size_bytes` is the larger of one rank's input and output."""
    if kind not in _STAND_INS:
        raise LayerwiseError(f"Unknown collective {kind!r}. Choose from {', '.join(KINDS)}.")
    if kind == "send":
        return size_bytes * float(ranks > 1)
    return size_bytes * ((2 if kind == "all_reduce" else 1) * (ranks - 1) / ranks)


def hops(kind: str, ranks: int) -> float:
    """Messages that follow one another. An all-to-all's overlap, so each further peer adds only a part of one."""
    if kind == "send":
        return 1
    if kind == "all_to_all":
        return 1 + (ranks - 2) / 4
    return (2 if kind == "all_reduce" else 1) * (ranks - 1)


@dataclass(frozen=True)
class Curve:
    """Times of one collective over one group, by ascending size."""

    kind: Annotated[Kind, checked_as(Words)]
    ranks: Annotated[int, whole(2, MAX_RANKS), LENIENT]
    nodes: RankCount
    sizes_bytes: Annotated[tuple[Annotated[float, number(1e-6, 1e18)], ...], FailFast()]
    seconds: Annotated[tuple[Annotated[float, number(1e-9, 1e6)], ...], FailFast()]

    @cached_property
    def peak_bytes_per_second(self) -> float:
        return max(
            bytes_sent(self.kind, s, self.ranks) / t for s, t in zip(self.sizes_bytes, self.seconds, strict=True)
        )

    def with_bandwidth(self, factor: float) -> "Curve":
        return replace(self, sizes_bytes=tuple(size * factor for size in self.sizes_bytes))

    def to_dict(self) -> dict[str, Any]:
        group = {"kind": self.kind, "ranks": self.ranks, "nodes": self.nodes}
        return group | {"sizes_bytes": list(self.sizes_bytes), "seconds": list(self.seconds)}

    @staticmethod
    def read(given: Fields) -> "Curve":
        ranks, nodes, sizes, seconds = (given[name] for name in ("ranks", "nodes", "sizes_bytes", "seconds"))
        if not (kind := parse_kind(given["kind"])):
            raise Mismatch(f"must be one of {', '.join(KINDS)}", "kind")
        if nodes > ranks:
            raise Mismatch(f"must be a number from 1 to {ranks}, not {nodes}", "nodes")
        if not sizes or list(sizes) != sorted(set(sizes)):
            raise Mismatch("must be a list of sizes that ascend", "sizes_bytes")
        if len(sizes) != len(seconds):
            raise Mismatch(f"has {len(seconds)} times for {len(sizes)} sizes", "seconds")
        return Curve(kind, ranks, nodes, tuple(map(float, sizes)), tuple(map(float, seconds)))


Curves = Annotated[tuple[Annotated[Curve, table_of(Curve, complete=True), AfterValidator(Curve.read)], ...], FailFast()]


@dataclass(frozen=True, eq=False)
class CollectiveTime:
    """One collective over one number of ranks: a latency, and a piecewise linear transfer time."""

    latency_seconds: float
    sent_bytes: Array
    transfer_seconds: Array

    def transfer(self, sent_bytes: Array) -> Array:
        return np.interp(sent_bytes, self.sent_bytes, self.transfer_seconds)


@dataclass(frozen=True)
class Link:
    """A tier of links, as one rank sees it in one direction."""

    bytes_per_second: Rate
    hop_seconds: Time
    launch_seconds: Time
    source: Words
    measured: Switch = False  # on the user's own machines, which a preset's curves were not
    shared: Switch = False  # one bus, which groups that run at once divide
    curves: Curves = ()

    def with_curves(self, curves: Iterable[Curve], source: str, measured: bool) -> "Link":
        curves = tuple(curves)
        peak = max(curve.peak_bytes_per_second for curve in curves)
        return replace(self, bytes_per_second=peak, curves=curves, source=source, measured=measured)

    def with_bandwidth(self, factor: float) -> "Link":
        if self.curves:
            return self.with_curves((curve.with_bandwidth(factor) for curve in self.curves), self.source, False)
        return replace(self, bytes_per_second=self.bytes_per_second * factor, measured=False)

    def has_curve(self, kind: str, ranks: int) -> bool:
        return any(curve.kind == kind and curve.ranks == ranks for curve in self.curves)

    @cached_property
    def reduces_in_switch(self) -> bool:
        """Whether the curves show NVLS."""
        peaks = {
            kind: max((curve.peak_bytes_per_second for curve in self.curves if curve.kind == kind), default=0)
            for kind in KINDS
        }
        return peaks["all_reduce"] > constants.NVLS_GAIN * max(peaks["all_gather"], peaks["reduce_scatter"]) > 0

    def timing(self, kind: str, ranks: int) -> CollectiveTime:
        if (kind, ranks) not in self._timings:
            self._timings[kind, ranks] = self._build_timing(kind, ranks)
        return self._timings[kind, ranks]

    @cached_property
    def _timings(self) -> dict[tuple[str, int], CollectiveTime]:
        return {}

    def _latency(self, kind: str, ranks: int) -> float:
        return max(self.launch_seconds + self.hop_seconds * hops(kind, ranks), 1e-12)

    def _build_timing(self, kind: str, ranks: int) -> CollectiveTime:
        if not self.curves:
            ends = np.array([0, _FAR_BYTES])
            return CollectiveTime(self._latency(kind, ranks), ends, ends / self.bytes_per_second)
        best = min((curve.kind for curve in self.curves), key=_STAND_INS[kind].index)
        curves = sorted((curve for curve in self.curves if curve.kind == best), key=lambda curve: curve.ranks)
        below = next((curve for curve in reversed(curves) if curve.ranks <= ranks), curves[0])
        above = next((curve for curve in curves if curve.ranks >= ranks), curves[-1])
        low, high = self._from_curve(below, kind, ranks), self._from_curve(above, kind, ranks)
        if below.ranks == above.ranks:
            return low
        # Between two measured group sizes, take a power law: on PCIe, bandwidth falls severalfold with each doubling.
        weight = math.log(ranks / below.ranks) / math.log(above.ranks / below.ranks)
        sent = np.union1d(low.sent_bytes, high.sent_bytes)
        return CollectiveTime(
            low.latency_seconds ** (1 - weight) * high.latency_seconds**weight,
            sent,
            low.transfer(sent) ** (1 - weight) * high.transfer(sent) ** weight,
        )

    def _from_curve(self, curve: Curve, kind: str, ranks: int) -> CollectiveTime:
        sent, seconds = bytes_sent(curve.kind, np.array(curve.sizes_bytes), curve.ranks), np.array(curve.seconds)
        # Noise only adds time, so a size that took longer than a larger one takes the larger one's time.
        seconds = np.minimum.accumulate(seconds[::-1])[::-1]
        rate, modelled = curve.peak_bytes_per_second, self._latency(curve.kind, curve.ranks)
        latency = max(seconds[0] - sent[0] / rate, min(modelled, seconds[0] / 2))
        if curve.sizes_bytes[0] > _SMALL_BYTES:
            latency = min(latency, modelled)
        transfer = seconds - latency
        # Below the curve, the time lost against the peak rate shrinks as the root of the size.
        below = 4.0 ** np.arange(-6, 0)
        lost = max(transfer[0] - sent[0] / rate, 0)
        return CollectiveTime(
            float(latency * self._latency(kind, ranks) / modelled),
            np.concatenate([[0], sent[0] * below, sent, [_FAR_BYTES]]),
            np.concatenate(
                [
                    [0],
                    (transfer[0] - lost) * below + lost * below**0.5,
                    transfer,
                    [_FAR_BYTES * transfer[-1] / sent[-1]],
                ]
            ),
        )

    def to_dict(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in ("source", "measured", "shared", "hop_seconds", "launch_seconds")}
        if self.curves:
            return data | {"curves": [curve.to_dict() for curve in self.curves]}
        return data | {"bytes_per_second": self.bytes_per_second}

    @staticmethod
    def read(given: Fields, base: "Link | None", tier: str) -> "Link":
        """The `given` fields laid over `base`. A typed bandwidth replaces the base's curves."""
        figures = ("bytes_per_second", "hop_seconds", "launch_seconds")
        curves, has_rate = given.get("curves", ()), "bytes_per_second" in given
        if curves and has_rate:
            raise Mismatch("would have no effect beside measured curves. Remove one or the other", tier, "bandwidth")
        changed = curves or not given.keys().isdisjoint(figures)
        fields = {name: getattr(base, name) for name in (*figures, "shared")} if base else {}
        fields["source"] = base.source if base and not changed else "cluster file"
        fields |= given | ({"bytes_per_second": 1e9} if curves else {}) | {"curves": ()}  # curves set the rate below
        require(fields, figures, tier)
        link = Link(**fields)
        if base and not changed:
            curves = base.curves
        elif base and base.curves and not has_rate and not curves:
            curves = tuple(link._with_own_latency(curve, base) for curve in base.curves)
        return link.with_curves(curves, link.source, link.measured) if curves else link

    def _with_own_latency(self, curve: Curve, base: "Link") -> Curve:
        transfer = base.timing(curve.kind, curve.ranks).transfer
        seconds = transfer(bytes_sent(curve.kind, np.array(curve.sizes_bytes), curve.ranks))
        return replace(curve, seconds=tuple((seconds + self._latency(curve.kind, curve.ranks)).tolist()))
