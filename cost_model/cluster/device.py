"""What one rank computes with."""

from dataclasses import asdict, dataclass
from typing import Annotated

import torch
from pydantic import BeforeValidator

from layerwise.cost_model.cluster.fields import TYPED, Fields, Flops, MemoryBytes, Rate, Switch, Time, Words, require
from layerwise.schema import one_of


@dataclass(frozen=True)
class Device:
    """A GPU, or one rank's share of a CPU. Rates are a data sheet's peaks, or if `measured`, the best seen."""

    name: Words
    kind: Annotated[str, one_of("cuda", "cpu"), BeforeValidator(lambda kind: str(kind).strip().lower())]
    memory_bytes: MemoryBytes
    fp64_flops_per_second: Flops
    fp32_flops_per_second: Flops
    tf32_flops_per_second: Flops
    fp16_flops_per_second: Flops
    bf16_flops_per_second: Flops
    memory_bytes_per_second: Rate  # reads plus writes
    host_bytes_per_second: Rate  # pinned copies, one direction; on a CPU, copies into pages fresh from the system
    kernel_seconds: Time  # the least time of a kernel in a CUDA graph, or of an operator on CPU
    source: Words
    measured: Switch = False

    def flops_per_second(self, dtype: torch.dtype, tf32: bool = False) -> float:
        """The rate of a large matrix product."""
        if dtype in (torch.float64, torch.complex128):
            return self.fp64_flops_per_second
        if dtype == torch.float16:
            return self.fp16_flops_per_second
        if dtype.is_floating_point and dtype.itemsize <= 2:
            return self.bf16_flops_per_second
        return self.tf32_flops_per_second if tf32 and dtype == torch.float32 else self.fp32_flops_per_second

    @staticmethod
    def read(given: Fields, base: "Device | None") -> "Device":
        """The `given` fields laid over `base`."""
        fields: Fields = asdict(base) if base else {"kind": "cuda", "source": "cluster file"}
        fields |= {"measured": False} | given
        require(fields, (*FIGURES, "name"), "device")
        fields["memory_bytes"] = round(fields["memory_bytes"])
        if base and "source" not in given and any(getattr(base, name) != fields[name] for name in FIGURES):
            fields["source"] = f"cluster file, over {base.source}"
        return Device(**fields)


FIGURES = tuple(name for name in Device.__annotations__ if name in TYPED)
