"""Improves a choice of keeping, recomputing and offloading with CP-SAT, and bounds how much better one could be."""

from typing import Any

import numpy as np
from ortools.sat.python import cp_model

from layerwise.search.memory.ledger import LEAST_OFFLOAD_BYTES, Ledger, State

MOST_ITEMS = 1200  # beyond this the solver does not get past its start in the time it has
UNITS = 20_000  # the limit is this many units of memory
TICKS = 1e6  # per second


def improve(ledger: Ledger, limit_bytes: float, host_bytes: float, seconds: float) -> float:
    """Starts from the ledger's states, which must fit, and leaves better ones in it if it finds any.

    Returns a lower bound on the time that any choice without nesting adds.
    """
    items, unit = ledger.items, limit_bytes / UNITS
    passing = [ledger.states[i] == "nested" and not item.uses for i, item in enumerate(items)]
    sources: list[tuple[set[int], float]] = []  # an item's parents and cost, seen through those only passed through
    for item in items:
        parents, cost = set(), item.seconds
        for parent in item.parents or ():
            parents |= sources[parent][0] if passing[parent] else {parent}
            cost += sources[parent][1] * passing[parent]
        sources.append((parents, cost))
    last = [item.uses[-1] if item.uses else -1 for item in items]
    for index in reversed(range(len(items))):
        for parent in sources[index][0] if not passing[index] else ():
            last[parent] = max(last[parent], items[index].uses[0] if items[index].uses else last[index])
    chosen = [index for index in range(len(items)) if last[index] >= 0 and not passing[index]]
    if len(chosen) > MOST_ITEMS or any(ledger.states[index] == "nested" for index in chosen):
        return 0.0

    model: Any = cp_model.CpModel()
    keep, again, away = ({index: model.new_bool_var("") for index in chosen} for _ in range(3))
    first = {i: model.new_int_var(0, items[i].uses[0] if items[i].uses else last[i], "") for i in chosen}
    sizes = {index: round(items[index].size_bytes / unit) for index in chosen}
    intervals, demands = [], []
    present = {index: model.new_bool_var("") for index in chosen}
    for index in chosen:
        item = items[index]
        model.add(keep[index] + again[index] + away[index] == present[index])
        model.add(present[index] >= bool(item.uses))
        model.add(again[index] <= (item.parents is not None))
        model.add(away[index] <= (host_bytes > 0 and item.can_offload))
        if ledger.takes_no_memory(index):
            model.add(again[index] == present[index])
            sizes[index] = 0
        own = item.uses[0] if item.uses else last[index]
        start = model.new_int_var(0, own, "")
        model.add(start == 0).only_enforce_if(keep[index])
        model.add(start == first[index]).only_enforce_if(again[index])
        model.add(start == first[index] - (own - ledger.lead(index, own))).only_enforce_if(away[index])
        length = model.new_int_var(1, last[index] + 1, "")
        intervals.append(model.new_optional_interval_var(start, length, last[index] + 1, present[index], ""))
        demands.append(sizes[index])
        for parent in sources[index][0]:
            model.add_implication(again[index], present[parent])
            model.add(first[parent] <= first[index]).only_enforce_if(again[index])
        hint = ledger.states[index] if ledger.needed(index) else "unused"
        for variables, name in ((keep, None), (again, "recompute"), (away, "offload")):
            model.add_hint(variables[index], hint == name)
    base = np.ceil(ledger.base / unit).astype(int).tolist()
    for position, size in enumerate(base):
        intervals.append(model.new_fixed_size_interval_var(position, 1, ""))
        demands.append(max(size, 0))
    model.add_cumulative(intervals, demands, UNITS)
    # Implied by the above, but linear, which gives the solver its bound.
    for position in sorted({0, *(last[index] for index in chosen)})[:: 1 + len(chosen) // 150]:
        alive = [index for index in chosen if last[index] >= position]
        in_use = {index for index in alive if items[index].uses and items[index].uses[0] <= position}
        model.add(sum(sizes[i] * (1 if i in in_use else keep[i]) for i in alive) <= UNITS - base[position])

    stalls = []
    copies = [index for index in chosen if host_bytes > 0 and items[index].size_bytes >= LEAST_OFFLOAD_BYTES]
    spare = [
        {i: ledger.forward_seconds - items[i].made_seconds for i in copies},
        {i: ledger.clock[items[i].uses[0] if items[i].uses else last[i]] for i in copies},
    ]
    for deadlines in spare:
        stalls.append(model.new_int_var(0, 10**9, ""))
        queue = sorted(deadlines, key=deadlines.__getitem__)
        for count in range(len(queue), 0, -(1 + len(queue) // 40)):
            busy = sum(int(items[i].size_bytes / ledger.host_rate * TICKS) * away[i] for i in queue[:count])
            model.add(stalls[-1] >= busy - int(deadlines[queue[count - 1]] * TICKS))
    if copies and host_bytes < sum(items[index].size_bytes for index in copies):
        model.add(sum((items[i].size_bytes // 1024 + 1) * away[i] for i in copies) <= int(host_bytes // 1024))
    costs = (int(sources[i][1] * TICKS) * again[i] + int(ledger.offload_seconds(i) * TICKS) * away[i] for i in chosen)
    model.minimize(sum(costs) + sum(stalls))

    solver: Any = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = seconds, 8
    status = solver.solve(model)
    if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        before, added = list(ledger.states), ledger.seconds
        for index in chosen:
            state: State = (
                "recompute" if solver.value(again[index]) else "offload" if solver.value(away[index]) else None
            )
            ledger.set(index, state)
        if ledger.seconds > added or ledger.memory.max() > limit_bytes * 1.005:
            for index in chosen:
                ledger.set(index, before[index])
    return 0.0 if status == cp_model.INFEASIBLE else min(float(solver.best_objective_bound) / TICKS, ledger.seconds)
