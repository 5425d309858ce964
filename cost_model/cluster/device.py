"""What one rank computes with."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from layerwise.cost_model.cluster.fields import BYTES, FLOPS, RATE, TIME, Table

# Each figure's name in a typed file, and its unit.
FIGURES = {
    "memory_bytes": ("memory", BYTES),
    "fp64_flops_per_second": ("fp64", FLOPS),
    "fp32_flops_per_second": ("fp32", FLOPS),
    "tf32_flops_per_second": ("tf32", FLOPS),
    "fp16_flops_per_second": ("fp16", FLOPS),
    "bf16_flops_per_second": ("bf16", FLOPS),
    "memory_bytes_per_second": ("memory_bandwidth", RATE),
    "host_bytes_per_second": ("host_bandwidth", RATE),
    "kernel_seconds": ("kernel_time", TIME),
}


@dataclass(frozen=True)
class Device:
    """A GPU, or one rank's share of a CPU. Rates are a data sheet's peaks, or if `measured`, the best seen."""

    name: str
    kind: str  # "cuda" or "cpu"
    memory_bytes: int
    fp64_flops_per_second: float
    fp32_flops_per_second: float
    tf32_flops_per_second: float
    fp16_flops_per_second: float
    bf16_flops_per_second: float
    memory_bytes_per_second: float  # reads plus writes
    host_bytes_per_second: float  # pinned copies, one direction; on a CPU, copies into pages fresh from the system
    kernel_seconds: float  # the least time of a kernel in a CUDA graph, or of an operator on CPU
    source: str
    measured: bool = False

    def flops_per_second(self, dtype: torch.dtype, tf32: bool = False) -> float:
        """The rate of a large matrix product."""
        if dtype in (torch.float64, torch.complex128):
            return self.fp64_flops_per_second
        if dtype == torch.float16:
            return self.fp16_flops_per_second
        if dtype.is_floating_point and dtype.itemsize <= 2:
            return self.bf16_flops_per_second
        return self.tf32_flops_per_second if tf32 and dtype == torch.float32 else self.fp32_flops_per_second

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def read(table: Table, base: "Device | None") -> "Device":
        """The table's fields laid over `base`."""
        figures: dict[str, Any] = {
            plain: table.quantity(typed, plain, unit, getattr(base, plain, None))
            for plain, (typed, unit) in FIGURES.items()
        }
        figures["memory_bytes"] = round(figures["memory_bytes"])
        kind = table.text("kind", base.kind if base else "cuda").lower()
        if kind not in ("cuda", "cpu"):
            table.refuse("kind", f'must be "cuda" or "cpu", not {kind!r}')
        source = base.source if base else "cluster file"
        if base and any(getattr(base, plain) != value for plain, value in figures.items()):
            source = f"cluster file, over {source}"
        name = table.text("name", base.name if base else None)
        device = Device(
            name, kind, **figures, source=table.text("source", source), measured=table.flag("measured", False)
        )
        table.finish()
        return device
