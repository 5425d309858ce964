"""Minimises a sum of tables over discrete variables, exactly, by min-plus variable elimination.

Eliminating a variable replaces the tables that hold it by one table over its neighbours:
t(neighbours) = min over x of Σ tables(x, ...). OptCNN's node and edge elimination is the case of two neighbours.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CostTable = NDArray[np.float64]
Order = list[tuple[int, tuple[int, ...]]]  # each variable, with its neighbours when its turn comes

SLAB_ENTRIES = 2**16  # summed at a time, so that they stay in the processor's cache


class Term(NamedTuple):
    variables: tuple[int, ...]
    table: CostTable  # with a dim for each variable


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


class Elimination:
    """The steps that minimise one sum, whatever its tables hold. Those of repeated blocks are done once.

    Each term is its variables and the number of its table. Every distinct step makes a further table.
    """

    def __init__(self, count: int, terms: Sequence[tuple[tuple[int, ...], int]], order: Sequence[int]) -> None:
        turn, given = {variable: index for index, variable in enumerate(order)}, len({table for _, table in terms})
        buckets: list[list[tuple[tuple[int, ...], int]]] = [[] for _ in range(count)]
        self.count, self.constants = count, Counter[int]()
        self.distinct: dict[tuple[tuple[int, ...], ...], int] = {}  # for each term: its table, then its dims
        self.steps: list[tuple[int, list[int], int]] = []  # a variable, its neighbours and the distinct step

        def file(variables: tuple[int, ...], table: int) -> None:
            if variables:
                buckets[min(variables, key=turn.__getitem__)].append((variables, table))
            else:
                self.constants[table] += 1

        for term in terms:
            file(*term)
        for variable in order:
            if bucket := buckets[variable]:
                scope = [*dict.fromkeys([variable, *[other for variables, _ in bucket for other in variables]])]
                key = tuple([(table, *map(scope.index, variables)) for variables, table in bucket])
                step = self.distinct.setdefault(key, len(self.distinct))
                self.steps.append((variable, scope[1:], step))
                file(tuple(scope[1:]), given + step)

    def solve(self, given: Sequence[CostTable]) -> tuple[float, list[int]]:
        """The least sum, and a value of each variable that reaches it."""
        tables, sums = list(given), []
        for terms in self.distinct:
            sums.append(parts := merged([Term(term[1:], tables[term[0]]) for term in terms]))
            tables.append(eliminate(parts, 1 + max(dims[-1] for dims, _ in parts)))
        values, known = [0] * self.count, dict[tuple[int, ...], int]()
        for variable, neighbours, step in reversed(self.steps):
            if (key := (step, *[values[other] for other in neighbours])) not in known:
                chosen: list[Any] = [slice(None), *key[1:]]
                first, *rest = (table[tuple([chosen[dim] for dim in dims])] for dims, table in sums[step])
                known[key] = int(sum(rest, first).argmin())
            values[variable] = known[key]
        return sum(count * float(tables[table]) for table, count in self.constants.items()), values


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
