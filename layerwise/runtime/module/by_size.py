"""The CUDA graphs of one symbolic program on this rank."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from layerwise.graph.ir import Value
from layerwise.graph.symbolic.sizes import Sizes
from layerwise.runtime.cuda.pool import Captured
from layerwise.runtime.cuda.sizes import SizedGraphs
from layerwise.runtime.cuda.tape import NotReplayableError
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.execute.gradients import Destinations
from layerwise.runtime.module.job import Job


class BySize:
    def __init__(self, job: Job, destinations: Destinations) -> None:
        self.job, self.destinations = job, destinations
        self.graphs: dict[Executor, SizedGraphs] = {}
        self.possible = True

    def for_call(
        self, executor: Executor, given: Mapping[Value, Tensor], sizes: Sizes, slot: int, peak_bytes: int
    ) -> Captured | None:
        if not self.possible or not executor.serves(sizes):
            return None
        if executor not in self.graphs:
            self.graphs = {other: own for other, own in self.graphs.items() if other.seeds == executor.seeds}
            self.graphs[executor] = SizedGraphs(self.job.pool, self.destinations, self.job.plan.memory_bytes)
        try:
            return self.graphs[executor].for_call(sizes, executor, given, slot, peak_bytes)
        except NotReplayableError as error:
            self.possible = False
            self.job.warn(f"The model runs without CUDA graphs: {error}.")
            return None

    def measurements(self) -> dict[str, Any]:
        sizes = sum(bool(sighting.captured) for own in self.graphs.values() for sighting in own.seen.values())
        return {"streams": 1, "sizes": sizes, "graph_bytes": self.job.pool.size_bytes} if sizes else {}
