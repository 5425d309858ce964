"""The search as a sum of cost tables, solved over the candidates that a strategy allows."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from layerwise.cost_model.simulate.links import Floats
from layerwise.cost_model.simulate.simulator import Simulator
from layerwise.search.splits import elimination
from layerwise.search.splits.elimination import Term
from layerwise.search.splits.space import Allowed, Picks, Space
from layerwise.search.splits.tables import Weights, edge_terms, node_terms

MOST_SUMS = 2**21  # in one elimination, unless more candidates were asked for
MOST_ENTRIES = 2**22  # in the table that it leaves


class Solution(NamedTuple):
    picks: Picks
    objective: float
    memory_bytes: float


class Problem:
    def __init__(self, space: Space, simulator: Simulator) -> None:
        self.space, self.simulator = space, simulator
        self.edges, self.nodes = edge_terms(space, simulator), node_terms(space, simulator)
        self._orders: dict[Hashable, tuple[list[int], Allowed]] = {}

    def reprice_layers(self) -> None:
        """Once some have been timed."""
        self.nodes = node_terms(self.space, self.simulator)

    def _order(self, allowed: Allowed) -> tuple[list[int], Allowed]:
        """A variable with one candidate is no variable. Lists are cut from the end where a table would be too large."""
        key = tuple(allowed)
        if key not in self._orders:
            scopes = ([v for v in variables if len(allowed[v]) > 1] for variables, _ in self.edges)
            order = elimination.min_fill_order(len(allowed), scopes)
            most_sums = max(MOST_SUMS, self.space.most**3)
            sizes = elimination.fit_sizes([len(own) for own in allowed], order, most_sums, MOST_ENTRIES)
            self._orders[key] = [v for v, _ in order], [own[:size] for own, size in zip(allowed, sizes, strict=True)]
        return self._orders[key]

    def restricted(self, allowed: Allowed, weights: Weights) -> list[Term]:
        """The weighted tables, over the allowed candidates only."""
        tables: dict[Hashable, Floats] = {}
        numbers = {own: number for number, own in enumerate(dict.fromkeys(allowed))}
        number_of = [numbers[own] for own in allowed]  # quicker to hash than the lists
        terms = []
        for variables, costs in self.edges + self.nodes:
            key = id(costs), *[number_of[v] for v in variables]
            if key not in tables:
                table = costs.weighted(weights)
                for dim, own in reversed(list(enumerate(allowed[v] for v in variables))):
                    if len(own) == 1 or own != tuple(range(table.shape[dim])):
                        table = table.take(own[0] if len(own) == 1 else own, dim)
                tables[key] = table
            terms.append(Term(tuple([v for v in variables if len(allowed[v]) > 1]), tables[key]))
        return terms

    def solve(self, allowed: Allowed, weights: Weights) -> Solution:
        if all(len(own) == 1 for own in allowed):
            return self.evaluate(tuple(own[0] for own in allowed), weights)
        order, allowed = self._order(allowed)
        objective, values = elimination.solve(len(allowed), self.restricted(allowed, weights), order)
        picks = tuple(own[value] for own, value in zip(allowed, values, strict=True))
        return Solution(picks, objective, self.memory(picks, weights))

    def memory(self, picks: Picks, weights: Weights) -> float:
        tables = {id(costs): costs for _, costs in self.nodes}
        sizes = {key: np.broadcast_to(costs.memory(weights), costs.seconds.shape) for key, costs in tables.items()}
        return float(sum(sizes[id(costs)][picks[variable]] for (variable,), costs in self.nodes))

    def evaluate(self, picks: Picks, weights: Weights) -> Solution:
        terms = self.edges + self.nodes
        tables = {key: costs.weighted(weights) for key, costs in {id(c): c for _, c in terms}.items()}
        objective = sum(tables[id(costs)][tuple([picks[v] for v in variables])] for variables, costs in terms)
        return Solution(picks, float(objective), self.memory(picks, weights))

    def alternatives(self, picks: Picks, weights: Weights) -> list[tuple[Floats, Floats]]:
        """For each layer, the compute and the transfer seconds of each candidate, with its neighbours as they are.

        A parameter is stored as suits each candidate best.
        """
        layers = len(self.space.graph.layers)
        compute = [costs.seconds for _, costs in self.nodes]
        moves = [np.zeros_like(seconds) for seconds in compute[:layers]]
        known: dict[int, Floats] = {}
        for variables, costs in self.edges:
            if id(costs) not in known:
                table = costs.weighted(weights)
                stored = bool(variables) and variables[0] >= layers
                known[id(costs)] = (table + compute[variables[0]][:, None]).min(0) if stored else table
            table = known[id(costs)]
            if table.ndim == 1:
                moves[variables[-1]] += table
            elif table.ndim == 2:
                moves[variables[0]] += table[:, picks[variables[1]]]
                moves[variables[1]] += table[picks[variables[0]]]
        return list(zip(compute, moves, strict=False))
