"""Min-plus elimination against brute force and CP-SAT, and the price on memory against both."""

import itertools
import math

import numpy as np
import pytest
from ortools.sat.python import cp_model
from small_models import mlp, setting_for, transformer

from layerwise.search.splits import elimination
from layerwise.search.splits.capped import solve_capped
from layerwise.search.splits.elimination import Term
from layerwise.search.splits.tables import Weights


def random_graph(seed, count, largest, reach):
    """Terms over up to three variables, in any order, that lie within `reach` of each other. Costs are whole."""
    generator = np.random.default_rng(seed)
    sizes = generator.integers(1, largest + 1, count)
    terms = []
    for _ in range(2 * count):
        near = (generator.integers(count) + np.arange(min(reach, count))) % count
        variables = generator.permutation(near)[: generator.choice([0, 1, 2, 2, 2, 3])]
        table = np.asarray(generator.integers(0, 100, tuple(sizes[variables])), dtype=np.float64)
        terms.append(Term(tuple(variables.tolist()), table))
    return sizes.tolist(), terms


def cost(terms, values):
    return sum(table[tuple(values[v] for v in variables)] for variables, table in terms)


def order_of(count, terms):
    return elimination.min_fill_order(count, [term.variables for term in terms])


def solved(count, terms, order=None):
    tables = {id(table): table for _, table in terms}
    numbered = [(variables, list(tables).index(id(table))) for variables, table in terms]
    order = order or [variable for variable, _ in order_of(count, terms)]
    return elimination.Elimination(count, numbered, order).solve(list(tables.values()))


def by_cp_sat(sizes, terms):
    """A Boolean for each entry of each table, whose sums along a dim equal that variable's Booleans."""
    model, objective = cp_model.CpModel(), []
    chosen = [[model.new_bool_var("") for _ in range(size)] for size in sizes]
    for own in chosen:
        model.add_exactly_one(own)
    for variables, table in terms:
        entries = {index: model.new_bool_var("") for index in np.ndindex(table.shape)}
        model.add_exactly_one(entries.values())
        objective += [int(table[index]) * entry for index, entry in entries.items()]
        for dim, variable in enumerate(variables):
            for value, flag in enumerate(chosen[variable]):
                model.add(sum(entry for index, entry in entries.items() if index[dim] == value) == flag)
    model.minimize(sum(objective))
    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.linearization_level = 1, 2
    assert solver.solve(model) == cp_model.OPTIMAL
    return round(solver.objective_value)


@pytest.mark.parametrize("seed", range(40))
def test_elimination_equals_brute_force(seed, monkeypatch):
    monkeypatch.setattr(elimination, "SLAB_ENTRIES", (1, 7, 2**16)[seed % 3])
    sizes, terms = random_graph(seed, 1 + seed % 7, 4, reach=7)
    least = min(cost(terms, values) for values in itertools.product(*map(range, sizes)))
    any_order = np.random.default_rng(seed).permutation(len(sizes)).tolist()
    for total, values in (solved(len(sizes), terms), solved(len(sizes), terms, any_order)):
        assert total == cost(terms, values) == least


@pytest.mark.parametrize("seed", range(8))
def test_elimination_equals_cp_sat(seed):
    sizes, terms = random_graph(seed, 40, 5, reach=5)
    total, values = solved(len(sizes), terms)
    assert total == cost(terms, values) == by_cp_sat(sizes, terms)


def residual_chain(blocks, shared):
    tables = np.random.default_rng(0).integers(0, 100, (5, 6, 6)).astype(np.float64)
    pairs = list(zip([(0, 1), (1, 2), (2, 3), (3, 4), (0, 4)], tables, strict=True))
    terms = [Term((4 * i + a, 4 * i + b), t if shared else t.copy()) for i in range(blocks) for (a, b), t in pairs]
    return 4 * blocks + 1, terms


def test_repeated_blocks_are_reduced_once(monkeypatch):
    expected, widths, eliminate = solved(*residual_chain(50, shared=False))[0], [], elimination.eliminate
    monkeypatch.setattr(elimination, "eliminate", lambda terms, width: widths.append(width) or eliminate(terms, width))
    count, terms = residual_chain(50, shared=True)
    total, values = solved(count, terms)
    assert total == cost(terms, values) == expected
    assert 3 <= widths.count(3) <= 12  # of 150


def test_lists_are_cut_only_where_a_table_would_be_too_large():
    order = elimination.min_fill_order(6, [*itertools.combinations(range(4), 2), (3, 4), (4, 5)])
    sizes = elimination.fit_sizes([100] * 6, order, 2**21, 2**22)
    assert 2**20 < math.prod(sizes[:4]) <= 2**21
    assert sizes[4:] == [100, 100]
    sizes = elimination.fit_sizes([100] * 6, order, 2**40, 1000)
    assert 500 < max(math.prod(sizes[other] for other in neighbours) for _, neighbours in order) <= 1000


def test_the_gap_under_a_cap_holds_against_brute_force():
    setting = setting_for(*mlp([512, 2048, 512], 4096), "workstation:2")
    problem, weights = setting.problem, Weights(0.35)
    every = [problem.evaluate(picks, weights) for picks in itertools.product(*setting.allowed)]
    fastest, least_bytes = min(every, key=lambda s: s.objective), min(s.memory_bytes for s in every)
    assert problem.solve(setting.allowed, weights).objective == pytest.approx(fastest.objective)
    assert least_bytes < fastest.memory_bytes
    for cap_bytes in np.linspace(least_bytes, fastest.memory_bytes, 9):
        solution, gap = solve_capped(problem, setting.allowed, weights, cap_bytes)
        best = min(s.objective for s in every if s.memory_bytes <= cap_bytes)
        assert solution.memory_bytes <= cap_bytes
        assert solution.objective == pytest.approx(problem.evaluate(solution.picks, weights).objective)
        assert solution.objective / (1 + gap) <= best * (1 + 1e-9)
    smallest, gap = solve_capped(problem, setting.allowed, weights, least_bytes / 2)
    assert smallest.memory_bytes == least_bytes
    assert gap == pytest.approx(smallest.objective / fastest.objective - 1)


def test_a_cap_between_two_prices_is_met_closely():
    """All the blocks flip at one price, so only a mixture of the two solutions comes near the bound."""
    setting = setting_for(*transformer(16, 1024, 8, 1024), "l40s:4")
    problem, allowed, weights = setting.problem, setting.allowed, Weights(0.35)
    fastest, smallest = problem.solve(allowed, weights), problem.solve(allowed, weights._replace(price=1))
    cap_bytes = (fastest.memory_bytes + smallest.memory_bytes) / 2
    solution, gap = solve_capped(problem, allowed, weights, cap_bytes)
    assert smallest.memory_bytes < solution.memory_bytes <= cap_bytes < fastest.memory_bytes
    assert gap < 0.01
