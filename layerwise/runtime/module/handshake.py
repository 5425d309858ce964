"""The ranks' one agreement before a call: whether a program can serve it, and in which slot."""

import enum
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.runtime.module.accumulation import has_hooks
from layerwise.runtime.module.call_cache import Entry
from layerwise.runtime.module.job import Job
from layerwise.runtime.module.own.buffers import checksum
from layerwise.runtime.module.own.draws import Way
from layerwise.runtime.split import history

WAY_SHIFT = 8
HOOKED = "a parameter has a hook, which must see the rank's own gradient"
REPEATS = "it must repeat the random draws of an earlier call that did so"


class CallFlag(enum.IntEnum):
    """What each rank tells the others before a call. Above these bits stands its `Way`."""

    SYNC = 1
    WILLING = 2  # to build a program
    RECORDS = 4  # it would capture CUDA graphs, if any are lacking
    DUE = 8  # its buffers are to be rank 0's
    TRAINS = 16
    HOOKED = 32
    OWN_GRADIENTS = 64


@dataclass
class Intent:
    """What this rank means to do."""

    entry: Entry | None
    tensors: list[Tensor]
    parameters: Sequence[Tensor]
    sync: bool
    way: Way = Way.NEW
    willing: bool = False
    buffers_due: bool = False
    weights: Sequence[history.Sketch] = ()
    of_a_part: bool = False  # the call of the whole model has settled what concerns all of it


@dataclass
class Agreed:
    on_any: int  # flags
    way: Way
    obstacle: str | None  # to running a program
    hinders_parts: bool  # that obstacle
    builds: bool
    slot: int | None  # of the CUDA graphs' memory
    replays: bool  # every rank has the call's graphs there


def agree(job: Job, intent: Intent) -> Agreed:
    """Collective, and all ranks come to the same."""
    return conclude(job, intent, history.agree(job.ranks, "a forward call", offer(job, intent), wait=False))


def offer(job: Job, intent: Intent) -> tuple[int, ...]:
    plan, entry, gradients, trains = job.plan, intent.entry, job.gradients, torch.is_grad_enabled()
    runner = entry.runner if entry and entry.runner and entry.runner.optimised else None
    flags = (
        CallFlag.SYNC * intent.sync
        + CallFlag.WILLING * intent.willing
        + CallFlag.RECORDS * (runner is not None and runner.recording.possible)
        + CallFlag.DUE * intent.buffers_due
        + CallFlag.TRAINS * trains
        + CallFlag.HOOKED * (trains and plan.replicas > 1 and has_hooks(intent.parameters))
        + CallFlag.OWN_GRADIENTS * bool(gradients.own and not intent.of_a_part)
    )
    ready = runner.recording.ready(runner.executor, job.reduces(intent.sync) or not runner.means) if runner else 0
    digest, serial = (entry.digest, entry.serial) if entry else (0, 0)
    batch = checksum(intent.tensors) ^ digest if plan.replicas < job.ranks.world.size and not intent.of_a_part else 0
    intent.weights = norms_of(intent.parameters) if job.crosses and not job.splits else []
    return (
        digest,
        serial,
        flags + (intent.way << WAY_SHIFT),
        batch,
        history.checksum_of(intent.weights),
        job.pool.leased,
        ready,
    )


def conclude(job: Job, intent: Intent, rows: list[tuple[int, ...]]) -> Agreed:
    """From every rank's offer. Collective."""
    plan, entry, gradients = job.plan, intent.entry, job.gradients
    digests, serials, words, batches, sums, leased, readies = zip(*rows, strict=True)
    refuse_mixed_batches(batches, plan.replicas)
    on_any, on_all = functools.reduce(operator.or_, words), functools.reduce(operator.and_, words)
    if (on_any ^ on_all) & CallFlag.SYNC:
        raise LayerwiseError("Only some ranks are inside `no_sync`. Enter it on all of them or on none.")
    slot = job.pool.settle(functools.reduce(operator.or_, leased))
    replays = slot is not None and all(own >> slot & 1 for own in readies)
    gradients.irregular |= bool(on_any & CallFlag.OWN_GRADIENTS)
    if on_any & CallFlag.TRAINS and not intent.of_a_part and gradients.hooked != bool(on_any & CallFlag.HOOKED):
        gradients.hooked, replays = not gradients.hooked, False
    way = Way(words[0] >> WAY_SHIFT) if len({word >> WAY_SHIFT for word in words}) == 1 else Way.NEW
    builds = entry is not None and (len(set(serials)) > 1 or not entry.serial)
    obstacle, hinders_parts = None, True
    if len(set(sums)) > 1 and weights_differ(job, intent.weights):
        obstacle = "the ranks' weights differ"
    elif len(set(digests)) > 1:
        obstacle = "the ranks' shapes or modes differ"
    elif on_any & CallFlag.HOOKED and not job.is_data_parallel:
        obstacle, hinders_parts = HOOKED, False
    elif way is Way.PLAIN:
        obstacle, hinders_parts = REPEATS, False
    elif entry and builds and not on_all & CallFlag.WILLING and way is Way.NEW:
        obstacle = f"what it reads keeps changing: {entry.changed}" if entry.changed else "its shapes keep changing"
        hinders_parts = not entry.changed
    return Agreed(
        on_any, way, obstacle, bool(obstacle) and hinders_parts, builds and not obstacle, slot, replays and not builds
    )


def refuse_mixed_batches(batches: Sequence[int], replicas: int) -> None:
    run = len(batches) // replicas
    if odd := [rank for rank, batch in enumerate(batches) if batch != batches[rank - rank % run]]:
        raise LayerwiseError(
            f"Ranks {odd[0] - odd[0] % run} and {odd[0]} form one replica but passed different batches, or are "
            "in different modes. Give the sampler `model.replica` and `model.replicas`, and seed any augmentation "
            "by the replica."
        )


def weights_differ(job: Job, mine: Sequence[history.Sketch]) -> bool:
    first, *others = job.ranks.world.exchange("a forward call", mine)
    return not all(history.are_close(first, other) for other in others)


@torch.no_grad()
def norms_of(parameters: Sequence[Tensor]) -> list[history.Sketch]:
    """Enough to tell that the ranks' copies have gone apart."""
    floats = [parameter for parameter in parameters if parameter.is_floating_point() and parameter.numel()]
    norms = torch.stack(_torch.norms(floats, 2, torch.float64)).tolist() if floats else []
    return [(0, norm, 1e-6) for norm in norms]
