"""A plan: what each layer does on the mesh, and what that is predicted to cost. Plain data."""

import copy
import os
from dataclasses import dataclass, field, fields
from typing import Any

from layerwise.files import write_text
from layerwise.mesh import Mesh
from layerwise.plan import file as plan_file
from layerwise.plan import text as plan_text
from layerwise.program.build import Choices
from layerwise.program.saved import Fate


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields are the keys of the saved file, which docs/plans.md describes."""

    mesh: list[int]
    replicas: int
    parameters: dict[str, list[int]]  # the model's, by which a plan for another model is known
    layers: list[dict[str, Any]] = field(default_factory=list)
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

    def to_dict(self) -> dict[str, Any]:
        return {"format": plan_file.FORMAT, **{f.name: copy.deepcopy(getattr(self, f.name)) for f in fields(self)}}

    @staticmethod
    def from_dict(data: Any, where: str = "The plan") -> "Plan":
        return Plan(**plan_file.checked(data, where, [f.name for f in fields(Plan)]))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(path, plan_file.dumps(self.to_dict()))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        return Plan.from_dict(plan_file.read(path), f"Plan file {path}")

    def __str__(self) -> str:
        return plan_text.describe(self)

    def __repr__(self) -> str:
        return f"<Plan of {len(self.layers)} layers for {self.ranks} ranks>"
