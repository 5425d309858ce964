"""Keeps a model's CUDA graphs within its memory."""

import itertools

from torch import OutOfMemoryError, Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.graph.ir import Value
from layerwise.runtime.module.call_cache import Builder
from layerwise.runtime.module.runner import Job, Runner
from layerwise.units import format_bytes

MOST_REPLANS = 3
OUT_OF_MEMORY_STEP = 0.06  # of the peak, when all that is known is that it was too high


def record_within_budget(
    runner: Runner, given: dict[Value, Tensor], sync: bool, builder: Builder, module: nn.Module
) -> Runner:
    """Measures what the graphs take, and plans the memory again if that is more than predicted and allowed."""
    job, world, limit_bytes = runner.job, runner.job.ranks.world, runner.job.memory_bytes
    for attempt in itertools.count():
        program = runner.program
        try:
            runner.record(given, sync)
            needed_bytes = job.pool.size_bytes + program.fixed_bytes
        except OutOfMemoryError:
            if world.size > 1 or attempt == MOST_REPLANS:  # the others are in some collective
                raise
            needed_bytes = int(limit_bytes + OUT_OF_MEMORY_STEP * program.peak_bytes)
        needed_bytes = max(world.exchange("capturing", needed_bytes))
        if needed_bytes <= limit_bytes:
            break
        job.pool.release()
        if attempt == MOST_REPLANS:
            raise LayerwiseError(
                f"The compiled model takes {format_bytes(needed_bytes)} a device, and "
                f"{format_bytes(limit_bytes)} is allowed. Raise `memory`."
            )
        target_bytes = 0.99 * program.peak_bytes - (needed_bytes - limit_bytes)
        runner = Runner(builder(program.source, target_bytes), module, job)
        runner.optimise(given)
    return runner


def make_room(job: Job, needed_bytes: float) -> None:
    """A call without graphs cannot use their memory, so they go if both would not fit."""
    pool = job.pool
    if pool.size_bytes and not pool.busy and pool.size_bytes + needed_bytes > 0.9 * job.memory_bytes:
        pool.release()
