"""Minimises a sum of tables over discrete variables, exactly, by min-plus variable elimination.

Eliminating a variable replaces the tables that hold it by one table over its neighbours:
t(neighbours) = min over x of Σ tables(x, ...). OptCNN's node and edge elimination is the case of two neighbours.
"""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CostTable = NDArray[np.float64]
Order = list[tuple[int, tuple[int, ...]]]  # each variable, with its neighbours when its turn comes

SLAB_ENTRIES = 2**16  # summed at a time, so that they stay in the processor's cache


class Term(NamedTuple):
    variables: tuple[int, ...]
    table: CostTable  # with a dim for each variable. Terms that share one array are recognised as alike.


def min_fill_order(count: int, scopes: Iterable[Sequence[int]]) -> Order:
    """Always takes the variable that joins the fewest new pairs.

    Among equals it takes the one that has absorbed least. A block is then reduced from the inside, before anything
    from outside enters its tables, so its twins can reuse them.
    """
    absorbed = [0] * count
    neighbours: list[set[int]] = [set() for _ in range(count)]
    for scope in scopes:
        for a, b in itertools.permutations(set(scope), 2):
            neighbours[a].add(b)

    def score(variable: int) -> tuple[int, int, int, int]:
        own = neighbours[variable]
        many = len(own) > 12  # not worth counting
        fill = len(own) ** 2 if many else sum(b not in neighbours[a] for a, b in itertools.combinations(own, 2))
        return fill, len(own), absorbed[variable], variable

    scores = {variable: score(variable) for variable in range(count)}
    heap = sorted(scores.values())
    order = []
    while heap:
        entry = heapq.heappop(heap)
        variable = entry[-1]
        if scores.get(variable) != entry:
            continue
        del scores[variable]
        own = neighbours[variable]
        order.append((variable, tuple(own)))
        for other in own:
            neighbours[other] |= own
            neighbours[other] -= {other, variable}
            absorbed[other] += 1 + absorbed[variable]
        for other in own:
            scores[other] = score(other)
            heapq.heappush(heap, scores[other])
    return order


def fit_sizes(sizes: Sequence[int], order: Order, most_sums: int, most_entries: int) -> list[int]:
    """Domain sizes, cut where an elimination would take more than `most_sums` or leave more than `most_entries`."""
    fitted = list(sizes)
    for variable, neighbours in order:
        for clique, limit in (((variable, *neighbours), most_sums), (neighbours, most_entries)):
            while math.prod([fitted[member] for member in clique]) > limit:
                largest = max(fitted[member] for member in clique)
                for member in clique:
                    fitted[member] = min(fitted[member], largest * 7 // 8)
    return fitted


def solve(count: int, terms: Iterable[Term], order: Sequence[int]) -> tuple[float, list[int]]:
    """The least sum, and a value of each variable that reaches it. Repeated blocks are eliminated once."""
    turn = {variable: index for index, variable in enumerate(order)}
    buckets: list[list[Term]] = [[] for _ in range(count)]
    total = 0.0

    def file(term: Term) -> None:
        nonlocal total
        if term.variables:
            buckets[min(term.variables, key=turn.__getitem__)].append(term)
        else:
            total += float(term.table)

    for term in terms:
        file(term)
    known: dict[Hashable, tuple[CostTable, list[Term]]] = {}
    steps = []
    for variable in order:
        if not (bucket := buckets[variable]):
            continue
        scope = [*dict.fromkeys([variable, *(other for term in bucket for other in term.variables)])]
        key = tuple([(id(term.table), *map(scope.index, term.variables)) for term in bucket])
        if key not in known:
            parts = merged([Term(tuple(map(scope.index, term.variables)), term.table) for term in bucket])
            known[key] = eliminate(parts, len(scope)), parts
        table, parts = known[key]
        steps.append((scope, parts))
        file(Term(tuple(scope[1:]), table))
    values = [0] * count
    for scope, parts in reversed(steps):
        chosen: list[Any] = [slice(None), *(values[other] for other in scope[1:])]
        first, *rest = (table[tuple([chosen[dim] for dim in dims])] for dims, table in parts)
        values[scope[0]] = int(sum(rest, first).argmin())
    return total, values


def merged(terms: list[Term]) -> list[Term]:
    """One term for each set of variables, with its dims in ascending order. The smallest comes first."""
    sums: dict[tuple[int, ...], CostTable] = {}
    for variables, table in terms:
        key = tuple(sorted(variables))
        table = table.transpose([variables.index(variable) for variable in key])
        sums[key] = sums[key] + table if key in sums else table
    return sorted(map(Term, sums, sums.values()), key=lambda term: term.table.size)


def eliminate(terms: list[Term], width: int) -> CostTable:
    """The least sum over variable 0, which every term has, for each value of variables 1 to `width` - 1."""
    tables = [
        np.ascontiguousarray(table)[*(slice(None) if dim in dims else None for dim in range(width))]
        for dims, table in terms
    ]
    size, *shape = np.broadcast_shapes(*(table.shape for table in tables))
    rows = max(SLAB_ENTRIES // math.prod(shape), 1)
    least = np.full(shape, np.inf)
    for start in range(0, size, rows):
        first, *rest = (table[start : start + rows] for table in tables)
        np.minimum(least, sum(rest, first).min(0), out=least)
    return least
