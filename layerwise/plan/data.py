"""What a plan holds. The names are the keys of the saved file, which docs/plans.md describes."""

from dataclasses import dataclass, field
from typing import Any, Literal, Required, TypedDict

from layerwise.mesh import Mesh
from layerwise.program.build import Choices
from layerwise.program.saved import Fate

Figure = Literal[
    "forward_seconds", "backward_seconds", "transfer_seconds", "bytes_sent", "parameter_bytes", "saved_bytes",
    "recomputed_bytes", "offloaded_bytes",
]  # fmt: skip


class RunnerUp(TypedDict):
    split: dict[str, int]
    extra_compute_seconds: float
    extra_transfer_seconds: float


class PlannedLayer(TypedDict, total=False):
    """The planner writes every key. A file that was typed may have only the required ones."""

    name: Required[str]
    op: Required[str]
    split: Required[dict[str, int]]
    axes: Required[list[str | None]]
    shape: Required[list[int]]
    inputs: list[str]
    has_rule: bool
    measured: bool
    sharded: bool
    forward_seconds: float
    backward_seconds: float
    transfer_seconds: float
    parameter_bytes: float
    saved_bytes: float
    recomputed_bytes: float
    offloaded_bytes: float
    bytes_sent: float
    runner_up: RunnerUp | None


def compute_seconds(layer: PlannedLayer) -> float:
    return float(layer.get("forward_seconds", 0) + layer.get("backward_seconds", 0))


@dataclass(frozen=True, kw_only=True)
class PlanData:
    mesh: list[int]
    replicas: int
    parameters: dict[str, list[int]]  # the model's, by which a plan for another model is known
    layers: list[PlannedLayer] = field(default_factory=list)
    storage: dict[str, list[int | None]] = field(default_factory=dict)
    saved: dict[str, Fate] = field(default_factory=dict)
    tight: bool = False  # a memory budget or policy shaped it
    fuse: bool = False
    compact: bool = False
    streams: int | None = None  # None: timed on the device
    fragments: int = 1
    light_fragments: bool = False
    interiors: bool = False
    fallback: str | None = None  # why the model cannot be captured

    cluster: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    memory_bytes: int
    host_bytes: int = 0
    step_seconds: float = 0
    peak_bytes: int = 0
    bytes_sent: int = 0
    baselines: dict[str, dict[str, float] | None] = field(default_factory=dict)
    search: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    forecast: dict[str, Any] = field(default_factory=dict)  # the detail behind reports
    source: dict[str, Any] = field(default_factory=dict)  # the command line's model and input

    @property
    def ranks(self) -> int:
        return Mesh(tuple(self.mesh)).ranks

    @property
    def choices(self) -> Choices:
        splits = {layer["name"]: tuple(layer["axes"]) for layer in self.layers}
        storage = {name: tuple(dims) for name, dims in self.storage.items()}
        passes = self.fragments, self.light_fragments, self.interiors
        return Choices(Mesh(tuple(self.mesh)), self.replicas, splits, storage, *passes)
