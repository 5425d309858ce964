"""Where sizes vary, the weights' casts that backward needs anyway are made first, in one launch.

A new size runs without CUDA graphs, so the host limits it, and these are a third of its fused kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch

from layerwise import _torch
from layerwise.program.tasks import Convert, Program
from layerwise.runtime.execute.bind import Call, Step
from layerwise.runtime.execute.traces import Form


def lasting_casts(program: Program) -> list[Convert]:
    if not program.graph.symbols.used:
        return []
    weights = {slot for value, slot in program.given.items() if value.kind == "parameter"}
    kept = {slot for task in program.backward for slot in task.reads}
    casts = (task for task in program.forward if isinstance(task, Convert))
    return [task for task in casts if task.reads[0] in weights and task.writes[0] in kept]


def in_one_launch(casts: Sequence[Convert], forms: Sequence[Form]) -> Step:
    def run(_: Call, weights: list[Any]) -> list[torch.Tensor]:
        results = [torch.empty_strided(f.shape, f.strides, dtype=f.dtype, device=f.device) for f in forms]
        _torch.copy_all(results, weights)
        return results

    return Step(run, [task.reads[0] for task in casts], [task.writes[0] for task in casts], boundary=True)
