"""Searches under several assumptions, simulates the results and the baselines, and picks one."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from layerwise.cost_model.cluster import Cluster
from layerwise.cost_model.measure.profiler import Profiler, Track
from layerwise.cost_model.simulate.compute import ComputeModel
from layerwise.cost_model.simulate.links import LinkModel
from layerwise.cost_model.simulate.simulator import Simulator
from layerwise.cost_model.simulate.timing import Timing
from layerwise.errors import LayerwiseError
from layerwise.garbage import without_collection
from layerwise.graph.ir import Autograd, Graph
from layerwise.mesh import Mesh
from layerwise.program.build import Choices, build, place
from layerwise.program.fragments import can_fragment
from layerwise.program.tasks import Compute, Program
from layerwise.runtime.cuda.graphs import ROOM_FOR_STREAMS, STREAM_COUNTS, STREAMS_MEMORY, WORTHWHILE
from layerwise.search.memory.budget import Budget, Fitted, Fitter, smallest_budget
from layerwise.search.options import Options
from layerwise.search.splits import strategies
from layerwise.search.splits.capped import solve_capped
from layerwise.search.splits.problem import Problem, Solution
from layerwise.search.splits.space import Picks, Space
from layerwise.search.splits.tables import Weights
from layerwise.units import format_bytes, format_seconds

EXPOSED = (1.0, 0.35, 0.05)  # shares of the parameters' transfers that are assumed not to hide behind compute
KEPT = (1.0, 0.4, 0.1)  # shares of the saved activations that recomputation is assumed to leave
MODEL_ERROR = 0.05  # a smaller gain over data parallelism is not taken
FRAGMENT_COUNTS = (2, 3, 4, 8)
FRAGMENT_GAIN = 0.02  # what one more count must save
REALISED = 0.5  # of what streams save in the schedule, which sees neither their waits for memory nor the caches
STREAMS_BYTES = 100 * 2**20  # what further streams typically keep: libraries' workspaces, and part-used segments
HOPELESS = 3  # times the peak of a candidate that could not be made to fit
TIMING_ROUNDS = 3
SOLVER_SECONDS = 4.0
ALLOCATOR_SHARE = {"cuda": 0.96, "cpu": 1.0}  # of a budget; the rest is for rounding and fragmentation


@dataclass(eq=False)
class Candidate:
    picks: Picks
    choices: Choices
    plain: Program  # before the memory passes
    fitted: Fitted
    gap: float = 0.0

    @property
    def seconds(self) -> float:
        return self.fitted.forecast.step_seconds

    def dwarfs(self, other: "Candidate") -> bool:
        """Whether it is so much larger that it is not worth fitting into a budget that `other` missed."""
        own, theirs = self.fitted.forecast, other.fitted.forecast
        return own.peak_bytes > HOPELESS * theirs.peak_bytes and own.fixed_bytes >= theirs.fixed_bytes


def simulator_for(cluster: Cluster, mesh: Mesh, fused: bool, optimizer: str) -> Simulator:
    return Simulator(Timing(ComputeModel(cluster.device, fused), LinkModel(cluster, mesh)), optimizer)


class Planner:
    def __init__(self, graph: Graph, cluster: Cluster, options: Options) -> None:
        self.graph, self.cluster, self.options = graph, cluster, options
        self.replicas = options.replicas or cluster.ranks
        self.mesh = Mesh.of(cluster.ranks, cluster.nodes, self.replicas)
        self.search_seconds = 0.0
        self.notes: list[str] = []
        self.stream_seconds: dict[int, float] = {}
        self.fragment_seconds: dict[int, float] = {}
        self.memory_bytes = options.memory or cluster.device.memory_bytes
        host_bytes = options.host_bytes(cluster.per_node) * (cluster.device.kind == "cuda")
        self.budget = Budget(
            self.memory_bytes * ALLOCATOR_SHARE[cluster.device.kind], host_bytes, options.memory_policy
        )
        if options.memory_policy.startswith("offload") and not host_bytes:
            raise LayerwiseError(f"memory_policy '{options.memory_policy}' needs a GPU and some `host_memory`.")
        self._observed: dict[object, Autograd] = {}
        self._candidates: dict[Picks, Candidate] = {}
        with self._searching():
            self.simulator = simulator_for(cluster, self.mesh, bool(options.fuse), options.optimizer)
            self.space = Space(graph, self.mesh, self.replicas, cluster.per_node, options.pin, options.candidates)
            self.problem = Problem(self.space, self.simulator)
            self.allowed = self.space.allowed(strategies.strategy(options.strategy), pinned=True)
        self.fitter = Fitter(self.simulator, self.budget)

    @contextlib.contextmanager
    def _searching(self) -> Iterator[None]:
        start = time.perf_counter()
        with without_collection():
            yield
        self.search_seconds += time.perf_counter() - start

    def _solve(self) -> list[Solution]:
        exposures = EXPOSED if self.options.strategy == "auto" and self.mesh.ranks > 1 else EXPOSED[:1]
        with self._searching():
            return [self.problem.solve(self.allowed, Weights(exposed)) for exposed in exposures]

    def _baseline(self, name: str) -> Solution:
        with self._searching():
            return self.problem.solve(self.space.allowed(strategies.strategy(name), pinned=False), Weights())

    def measure(self, device: torch.device, track: Track) -> None:
        """Times every layer under data parallelism, then under each split that the search goes on to want."""
        profiler = Profiler(device, self.simulator.timing.compute, self.graph.compact, track)
        solutions = [self._baseline("data")]
        for round in range(TIMING_ROUNDS + 1):
            steps = (step for s in solutions for step in place(self.graph, self.space.choices(s.picks)))
            if not profiler.measure(s for s in steps if not (self.options.fuse and s.layer.fusible)) and round:
                break
            with self._searching():
                self.problem.reprice_layers()
            solutions = self._solve()

    def _build(self, picks: Picks, choices: Choices, gap: float = 0.0) -> Candidate:
        plain = build(self.graph, choices, self._observed)
        return Candidate(picks, choices, plain, self.fitter.unconstrained(plain), gap)

    def candidate(self, picks: Picks, gap: float = 0.0) -> Candidate:
        if picks not in self._candidates:
            self._candidates[picks] = self._build(picks, self.space.choices(picks), gap)
        return self._candidates[picks]

    @without_collection()  # programs are many small objects with no cycles, and searching them takes 35% of the time
    def run(self) -> tuple[Candidate, dict[str, Candidate]]:
        """The choice, and the baselines as they run with no budget."""
        solutions = {name: self._baseline(name) for name in strategies.BASELINES}
        self._count_streams(self.candidate(solutions["data"].picks))
        baselines = {name: self.candidate(solution.picks) for name, solution in solutions.items()}
        found = [self.candidate(solution.picks) for solution in self._solve()]
        if self.options.strategy == "auto":
            found += [baseline for baseline in baselines.values() if self.space.meets_pins(baseline.picks)]
        best = self._with_interiors(self._with_fragments(self._within_budget(found)))
        free = self.options.strategy == "auto" and not self.options.pin
        if free and not best.choices.is_data_parallel and self.replicas == self.mesh.ranks:
            best = self._unless_data_is_as_good(best, baselines["data"])
        if best.fitted.tight and self.budget.policy == "auto":
            solved = self._fitted(best, SOLVER_SECONDS)
            best = min(best, solved, key=lambda c: (not self.fitter.fits(c.fitted), c.seconds, c.fitted.gap))
        return self._with_streams_memory(best), {name: self._with_streams_memory(b) for name, b in baselines.items()}

    def _with_streams_memory(self, candidate: Candidate) -> Candidate:
        """A run takes further streams only where memory is to spare, so theirs is counted once a plan fits."""
        forecast, spare_bytes = candidate.fitted.forecast, self.memory_bytes - candidate.fitted.forecast.peak_bytes
        if self.simulator.stream_gain >= WORTHWHILE or spare_bytes < ROOM_FOR_STREAMS * forecast.peak_bytes:
            return candidate
        added = int(min(STREAMS_BYTES, STREAMS_MEMORY * forecast.peak_bytes))
        forecast = replace(
            forecast,
            peak_bytes=forecast.peak_bytes + added,
            fixed_bytes=forecast.fixed_bytes + added,
            memory=forecast.memory + added,
        )
        return replace(candidate, fitted=replace(candidate.fitted, forecast=forecast))

    def _count_streams(self, data: Candidate) -> None:
        """What streams gain under data parallelism is taken to hold for every plan."""
        if self.cluster.device.kind != "cuda":
            return
        asked = self.options.streams
        seconds = self.simulator.stream_seconds(data.fitted.program, tuple(sorted({*STREAM_COUNTS, asked or 1})))
        used = seconds[asked] if asked else min(seconds.values())
        self.stream_seconds, self.simulator.stream_gain = seconds, 1 - REALISED * (1 - used / seconds[1]) if used else 1
        data.fitted.forecast = self.simulator.run(data.fitted.program)

    def _within_budget(self, found: list[Candidate]) -> Candidate:
        fastest = min(found, key=lambda candidate: candidate.seconds)
        priced = [] if self.fitter.fits(fastest.fitted) else self._under_cap(fastest)
        misses: dict[Candidate, Candidate] = {}
        if best := self._fastest_that_fits(found + priced, misses):
            return best
        smallest = [self._capped(kept, 0)[0] for kept in KEPT]
        if best := self._fastest_that_fits([own for own in smallest if own not in misses], misses):
            return best
        # Fragments shrink the tensors that are in use at once, which recomputation cannot.
        for count in FRAGMENT_COUNTS if self.options.fragments is None else ():
            cuts, cut_misses = self._fragmented(fastest, count), dict[Candidate, Candidate]()
            if best := self._fastest_that_fits(cuts, cut_misses):
                return best
            least_bytes = min(miss.fitted.forecast.peak_bytes for miss in misses.values())
            if not any(miss.fitted.forecast.peak_bytes < 0.95 * least_bytes for miss in cut_misses.values()):
                break
            found, misses = found + cuts, misses | cut_misses
        # The budget that the refusal names must work, so it rests on candidates that every budget leads to.
        lasting = [misses[own] for own in found + smallest if own in misses] or list(misses.values())
        raise self._refusal(min(lasting, key=lambda candidate: candidate.fitted.forecast.peak_bytes))

    def _capped(self, kept: float, cap_bytes: float) -> tuple[Candidate, float]:
        """With its bytes according to the sum."""
        with self._searching():
            solution, gap = solve_capped(self.problem, self.allowed, Weights(EXPOSED[1], kept=kept), cap_bytes)
        return self.candidate(solution.picks, gap), solution.memory_bytes

    def _under_cap(self, fastest: Candidate) -> list[Candidate]:
        """Each assumption about what recomputation leaves gives one. What the sum misses is taken off the cap."""
        found = []
        missed = self.simulator.fixed_bytes(fastest.plain) - self.simulator.state_bytes(fastest.plain)
        for kept in KEPT:
            cap_bytes = self.budget.peak_bytes - min(missed, self.budget.peak_bytes / 2)
            for _ in range(2 if kept == 1 else 1):
                candidate, size_bytes = self._capped(kept, cap_bytes)
                found.append(candidate)
                if self.fitter.fits(candidate.fitted) or size_bytes > cap_bytes:
                    break
                cap_bytes = size_bytes - (candidate.fitted.forecast.peak_bytes - self.budget.peak_bytes)
        return found

    def _fitted(self, candidate: Candidate, solver_seconds: float = 0) -> Candidate:
        if self.fitter.fits(candidate.fitted) and self.budget.policy == "auto" and not solver_seconds:
            return candidate
        return replace(candidate, fitted=self.fitter.fit(candidate.plain, solver_seconds))

    def _fastest_that_fits(self, found: list[Candidate], misses: dict[Candidate, Candidate]) -> Candidate | None:
        """Adds to `misses` each candidate that does not fit, with the smallest that it became."""
        best = None
        for candidate in sorted(dict.fromkeys(found), key=lambda candidate: candidate.seconds):
            if best is not None and candidate.seconds >= best.seconds:  # fitting only adds time
                break
            if any(candidate.dwarfs(miss) for miss in misses):
                continue
            fitted = self._fitted(candidate)
            if not self.fitter.fits(fitted.fitted):
                misses[candidate] = fitted
            elif best is None or fitted.seconds < best.seconds:
                best = fitted
        return best

    def _unless_data_is_as_good(self, best: Candidate, data: Candidate) -> Candidate:
        best_seconds = max(best.seconds, best.fitted.forecast.python_seconds)  # no plan outruns the host
        if data.seconds * (1 - MODEL_ERROR) > best_seconds:
            return best
        data = self._fitted(data)
        if not self.fitter.fits(data.fitted) or data.seconds * (1 - MODEL_ERROR) > best_seconds:
            return best
        self.notes.append(
            f"Kept data parallelism: the best other plan takes {format_seconds(best_seconds)} a step, which is within "
            f"the model's error of {MODEL_ERROR:.0%}."
        )
        return self._with_fragments(data)

    def _with_fragments(self, whole: Candidate) -> Candidate:
        """Fragments hide only the time that the compute spends waiting, so without any, none are tried."""
        self.fragment_seconds, best, asked = {}, whole, self.options.fragments
        self.fragment_seconds[whole.choices.fragments] = whole.seconds
        if asked == 1 or whole.choices.fragments > 1:
            return whole
        if asked:
            if (cut := self._fastest_that_fits(self._fragmented(whole, asked), {})) is None:
                self.notes.append(
                    f"No layer's batch can be cut into {asked} fragments within the budget, so there is one."
                )
                return whole
            self.fragment_seconds[asked] = cut.seconds
            return cut
        if whole.choices.is_data_parallel or whole.fitted.forecast.waiting_seconds <= FRAGMENT_GAIN * whole.seconds:
            return whole
        for count in FRAGMENT_COUNTS:
            if (cut := self._fastest_that_fits(self._fragmented(whole, count), {})) is None:
                break
            self.fragment_seconds[count] = cut.seconds
            if cut.seconds > best.seconds * (1 - FRAGMENT_GAIN):
                break
            best = cut
        return best

    def _fragmented(self, whole: Candidate, count: int) -> list[Candidate]:
        """With the layers that have heavy weights left whole, and with those cut too, as far as these differ."""
        steps = place(self.graph, whole.choices)
        ways = {tuple(can_fragment(step, count, light) for step in steps): light for light in (False, True)}
        wishes = (replace(whole.choices, fragments=count, light_fragments=ways[cuts]) for cuts in ways if any(cuts))
        tried = (self._build(whole.picks, choices, whole.gap) for choices in wishes)
        return [candidate for candidate in tried if len(candidate.plain.forward) > len(whole.plain.forward)]

    def _with_interiors(self, plain: Candidate) -> Candidate:
        spatial = any({"height", "width", "depth"}.intersection(labels) for labels in plain.choices.splits.values())
        if not spatial or plain.choices.fragments > 1:
            return plain
        tried = self._fitted(self._build(plain.picks, replace(plain.choices, interiors=True), plain.gap))
        return tried if self.fitter.fits(tried.fitted) and tried.seconds < plain.seconds else plain

    def _refusal(self, smallest: Candidate) -> LayerwiseError:
        forecast, share = smallest.fitted.forecast, ALLOCATOR_SHARE[self.cluster.device.kind]
        if forecast.host_bytes > self.budget.host_bytes:
            return LayerwiseError(
                f"memory_policy '{self.budget.policy}' needs {format_bytes(forecast.host_bytes)} of the host's memory "
                f"for each rank, and {format_bytes(self.budget.host_bytes)} is allowed. Raise `host_memory`."
            )
        needed = smallest_budget(self.simulator, self.budget, smallest.plain, forecast.peak_bytes, share)
        layers = (task for task in smallest.plain.forward if isinstance(task, Compute))
        sizes = {t.placed.layer.name: sum(slot.size_bytes for slot in t.writes if not slot.view_of) for t in layers}
        copies = 2 + self.simulator.optimizer.state
        sizes |= {v.name: copies * slot.size_bytes for v, slot in smallest.plain.given.items() if v.kind == "parameter"}
        names = sorted(sizes, key=lambda name: -sizes[name])[:3]
        largest = ", ".join(f"{name} ({format_bytes(sizes[name])})" for name in names)
        return LayerwiseError(
            f"No plan fits in {format_bytes(self.memory_bytes)} a device. The smallest budget that works is "
            f"{format_bytes(needed)}, which is {format_bytes(needed - self.memory_bytes)} more. The largest "
            f"layers are {largest}. Raise `memory`, add devices, or use a smaller batch or optimizer."
        )
