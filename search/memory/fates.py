"""Chooses what to keep, recompute and offload: by a fixed policy, or for the least time under a peak (Layup)."""

import bisect
import heapq
import math

import numpy as np
from ortools.graph.python.max_flow import SimpleMaxFlow

from layerwise.search.memory.ledger import LEAST_OFFLOAD_BYTES, Item, Ledger, State

POLICIES = ("auto", "offload_all", "offload_convolutions", "recompute_all")
MOST_PASSES = 6
MOST_WEIGHED = 2500  # tensors
MOST_WEIGHED_AT_NEED = 6000  # where segments do not fit; any more would take many minutes
MOST_REBUILDS = 12  # of one nested tensor


def default_states(items: list[Item], fused: bool) -> list[State]:
    """With no budget: what the user's `checkpoint` calls drop, and what fusion recomputes for free."""
    states: list[State] = [
        "nested" if item.parents is not None and item.cheap and not item.uses else None for item in items
    ]
    if fused:
        cut_elementwise(items, states)
    leaves = {p for item in items for p in item.parents or () if item.checkpoint != items[p].checkpoint}
    for index, item in enumerate(items):
        if item.checkpoint and item.parents is not None and index not in leaves:
            states[index] = states[index] or "recompute"
    return states


def cut_elementwise(items: list[Item], states: list[State]) -> None:
    """In a chain of elementwise layers, saves the tensors with the fewest bytes from which the rest follow.

    That is a minimum cut, in which a tensor that would not otherwise be written counts twice. A normalisation is
    part of a chain only if backward reads its result, as SiLU's does: the same kernels read its input anyway.
    """
    flow, source, sink, endless = SimpleMaxFlow(), 2 * len(items), 2 * len(items) + 1, 2**50
    free = [
        item.parents is not None
        and item.cheap
        and not (item.written or item.whole or (item.normalised and item.passing))
        for item in items
    ]
    flow.add_arc_with_capacity(source, sink, 0)
    for index, item in enumerate(items):
        cost = 0 if item.whole else item.size_bytes * (1 if item.written or not item.cheap else 2)
        flow.add_arc_with_capacity(2 * index, 2 * index + 1, cost)
        for before in [2 * parent + 1 for parent in item.parents or ()] if free[index] else [source]:
            flow.add_arc_with_capacity(before, 2 * index, endless)
        if item.uses:
            flow.add_arc_with_capacity(2 * index + 1, sink, endless)
    flow.solve(source, sink)
    after = set(flow.get_sink_side_min_cut())
    for index, item in enumerate(items):
        if 2 * index + 1 in after:
            states[index] = None if 2 * index not in after else "recompute" if item.uses else "nested"


def apply_policy(ledger: Ledger, policy: str) -> None:
    def offloads(item: Item) -> bool:
        wanted = policy == "offload_all" or item.feeds_convolution
        return wanted and item.can_offload

    pairs = zip(ledger.items, ledger.states, strict=True)
    offloaded: list[State] = [state or ("offload" if offloads(item) else None) for item, state in pairs]
    ledger.set_all(in_segments(ledger) if policy == "recompute_all" else offloaded)


def in_segments(ledger: Ledger) -> list[State]:
    """Keeps only what crosses between about √n even segments, as Chen et al. (2016) do."""
    items = ledger.items
    saved = [item.size_bytes for item in items if item.uses]
    segment_bytes = sum(saved) / max(math.sqrt(len(saved) / 3), 1)
    last_child = [max(children, default=0) for children in ledger.children]
    boundaries, used_bytes, reach = [], 0, 0
    for index, item in enumerate(items):
        used_bytes += item.size_bytes * bool(item.uses)
        if used_bytes > segment_bytes * (1 if reach <= index else 2) and item.uses:  # at a narrow place if one comes
            boundaries.append(index)
            used_bytes = 0
        reach = max(reach, last_child[index] * (item.size_bytes >= LEAST_OFFLOAD_BYTES))
    states: list[State] = []
    for index, item in enumerate(items):
        crosses = bisect.bisect_left(boundaries, index) != bisect.bisect_left(boundaries, last_child[index] or index)
        states.append(None if crosses or item.parents is None else ledger.states[index] or "recompute")
    return states


def fit_by_segments(ledger: Ledger, limit_bytes: float) -> bool:
    """For a graph too long to weigh tensor by tensor: recomputes as few of its first segments as will do."""
    kept, segments = list(ledger.states), in_segments(ledger)

    def fits(end: int) -> bool:
        ledger.set_all(segments[:end] + kept[end:])
        return bool(ledger.memory.max() <= limit_bytes)

    return fits(len(kept)) and fits(bisect.bisect_left(range(len(kept)), True, key=fits))


def descend(ledger: Ledger, limit_bytes: float, host_bytes: float, nests: bool) -> bool:
    """Takes the change that removes the most excess for its time, until the peak fits. Then undoes the needless."""

    def excess() -> float:
        over = np.maximum(ledger.memory - limit_bytes, 0)
        return float(over @ over)

    def options(index: int) -> list[State]:
        item, found = ledger.items[index], []
        if ledger.needed(index):
            found = [None, *(["recompute"] + ["nested"] * nests if item.parents is not None else [])]
            found += ["offload"] * (host_bytes > 0 and item.can_offload)
        return [state for state in found if state != ledger.states[index]]  # type: ignore[misc]

    def price(index: int, state: State, now: tuple[float, float]) -> float:
        before = ledger.set(index, state)
        gain, seconds = now[0] - excess(), ledger.seconds - now[1]
        allowed = len(ledger.rebuilt[index]) <= MOST_REBUILDS and (
            state != "offload" or ledger.host_bytes <= host_bytes
        )
        ledger.set(index, before)
        return max(seconds, 1e-9) / gain if gain > 1e-9 * now[0] and allowed else math.inf

    if len(ledger.items) > MOST_WEIGHED and fit_by_segments(ledger, limit_bytes):
        return True
    if len(ledger.items) > MOST_WEIGHED_AT_NEED:
        return False
    for _ in range(MOST_PASSES):
        now = excess(), ledger.seconds
        if now[0] == 0:
            break
        moves = [(index, state) for index in range(len(ledger.items)) for state in options(index)]
        heap = [(ratio, move) for move in range(len(moves)) if (ratio := price(*moves[move], now)) < math.inf]
        if not heap:
            break
        heapq.heapify(heap)
        while heap and now[0] > 0:
            _, move = heapq.heappop(heap)
            ratio = price(*moves[move], now)  # it may have gone stale
            if heap and heap[0][0] * 1.1 < ratio < math.inf:
                heapq.heappush(heap, (ratio, move))
            elif ratio < math.inf:
                ledger.set(*moves[move])
                now = excess(), ledger.seconds
    if excess() > 0:
        return False
    for index in sorted(
        range(len(ledger.items)), key=lambda i: -ledger.items[i].seconds / max(ledger.items[i].size_bytes, 1)
    ):
        if ledger.states[index] is not None and ledger.needed(index):
            seconds, before = ledger.seconds, ledger.set(index, None)
            if excess() > 0 or ledger.seconds >= seconds or ledger.items[index].passing:
                ledger.set(index, before)
    return True
