"""Fits a program into a memory budget, with the simulator as the judge.

Fates are chosen with and without offloading, and nested only if neither fits. CP-SAT then improves the plan that wins.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from layerwise.cost_model.simulate.compute import ComputeModel
from layerwise.cost_model.simulate.simulator import Forecast, Simulator
from layerwise.cost_model.simulate.timing import Timing
from layerwise.program import saved
from layerwise.program.saved import Fate
from layerwise.program.tasks import Program
from layerwise.search.memory import fates
from layerwise.search.memory.ledger import Ledger, items_of
from layerwise.units import format_bytes, parse_bytes

REGION_SHARE = 0.08  # of the budget, the saved tensors that one compiled region may use up
LEAD_SHARE = 0.05  # of the budget, what may be on its way to or from the host
ATTEMPTS = 5


@dataclass(frozen=True)
class Budget:
    peak_bytes: float
    host_bytes: float = 0
    policy: str = "auto"


@dataclass
class Fitted:
    program: Program
    fates: dict[str, Fate]
    forecast: Forecast
    tight: bool = False  # the budget or a policy had a say
    gap: float = 0.0  # by which the step might be shorter under the best choice


class Fitter:
    def __init__(self, simulator: Simulator, budget: Budget) -> None:
        self.simulator, self.budget, timing = simulator, budget, simulator.timing
        # Every rank places the copies for itself, so it goes by estimates, which are the same everywhere.
        self.estimates = Timing(ComputeModel(timing.device, timing.fused), timing.links)

    def finish(self, plain: Program, chosen: Mapping[str, Fate], tight: bool) -> Fitted:
        program, fused = replace(plain), self.estimates.fused
        saved.apply_fates(program, chosen, fused)
        if tight:
            scale_bytes = min(self.budget.peak_bytes, self.simulator.run(plain).peak_bytes)
            if "offload" in chosen.values():
                seconds, _ = self.estimates.of(program)
                saved.overlap_copies(program, seconds.__getitem__, int(LEAD_SHARE * scale_bytes))
            if fused:
                saved.fence_regions(program, int(REGION_SHARE * scale_bytes))
        return Fitted(program, dict(chosen), self.simulator.run(program), tight)

    def ledger(self, plain: Program) -> Ledger:
        items = items_of(plain, self.simulator)
        return Ledger(plain, self.simulator, items, fates.default_states(items, self.estimates.fused))

    def unconstrained(self, plain: Program) -> Fitted:
        if not plain.backward or not (self.estimates.fused or any(layer.checkpoint for layer in plain.source.layers)):
            return Fitted(plain, {}, self.simulator.run(plain))
        return self.finish(plain, self.ledger(plain).fates(), False)

    def fits(self, fitted: Fitted) -> bool:
        return (
            fitted.forecast.peak_bytes <= self.budget.peak_bytes
            and fitted.forecast.host_bytes <= self.budget.host_bytes
        )

    def fit(self, plain: Program, solver_seconds: float = 0) -> Fitted:
        """The fastest that fits or, failing that, the smallest that was seen."""
        if self.budget.policy != "auto":
            ledger = self.ledger(plain)
            fates.apply_policy(ledger, self.budget.policy)
            return self.finish(plain, ledger.fates(), True)
        found = [self.unconstrained(plain)]
        if self.fits(found[0]) or not plain.backward or found[0].forecast.fixed_bytes > self.budget.peak_bytes:
            return found[0]
        for host_bytes in dict.fromkeys((0, self.budget.host_bytes)):
            if not (len(plain.forward) > fates.MOST_WEIGHED and any(map(self.fits, found))):
                found += self._attempts(plain, host_bytes, False, solver_seconds)
        if not any(map(self.fits, found)):
            found += self._attempts(plain, self.budget.host_bytes, True, 0)
        return min(found, key=lambda f: (0, f.forecast.step_seconds) if self.fits(f) else (1, f.forecast.peak_bytes))

    def _attempts(self, plain: Program, host_bytes: float, nests: bool, solver_seconds: float) -> list[Fitted]:
        """The ledger leaves out short-lived tensors, so its limit is lowered by what the simulator finds over."""
        found: list[Fitted] = []
        limit_bytes, bound = self.budget.peak_bytes, 0.0
        for solves in dict.fromkeys((False, solver_seconds > 0 and len(plain.forward) <= fates.MOST_WEIGHED)):
            for attempt in range(ATTEMPTS - 2 * solves):
                ledger = self.ledger(plain)
                if not fates.descend(ledger, limit_bytes, host_bytes, nests):
                    return [*found, self.finish(plain, ledger.fates(), True)]
                if solves:
                    from layerwise.search.memory.fate_solver import improve  # CP-SAT is slow to import

                    bound = improve(ledger, limit_bytes, host_bytes, solver_seconds)
                found.append(self.finish(plain, ledger.fates(), True))
                found[-1].gap = (ledger.seconds - bound) / found[-1].forecast.step_seconds
                if self.fits(found[-1]):
                    break
                over_bytes = found[-1].forecast.peak_bytes - self.budget.peak_bytes
                limit_bytes = min(limit_bytes, ledger.memory.max()) - max(
                    over_bytes, 0.004 * limit_bytes * (attempt + 1)
                )
        return found


def smallest_budget(simulator: Simulator, budget: Budget, plain: Program, known_bytes: float, share: float) -> int:
    """The least `memory`, to 2%, for which `fit` succeeds, given that it reached a peak of `known_bytes`.

    A plan aims at `share` of it. `fit` can fail for a slightly larger one, so each is tried as it would be printed.
    """

    def printed(size_bytes: float) -> int:
        return parse_bytes(format_bytes(size_bytes), "memory")

    def fits(size_bytes: float) -> bool:
        fitter = Fitter(simulator, replace(budget, peak_bytes=printed(size_bytes) * share))
        return fitter.fits(fitter.fit(plain))

    low, high = max(budget.peak_bytes, simulator.fixed_bytes(plain)) / share, 1.005 * known_bytes / share
    while not fits(high):
        low, high = high, high * 1.1
    while high > 1.02 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(middle) else (middle, high)
    return printed(high)
