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
from layerwise.runtime.module.call_cache.entries import CallRequest
from layerwise.runtime.module.job import Job
from layerwise.runtime.module.own.buffers import checksum
from layerwise.runtime.module.own.draws import Way
from layerwise.runtime.split import history

WAY_SHIFT = 16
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
    ASKS = 128  # for a program
    REFUSED = 256  # it knows that it cannot be captured
    CHANGED = 512  # what it reads is not as any program has it
    STEADY = 1024  # it wants a program for its own sizes
    COMPILES = 2048
    CANNOT_REPEAT = 4096  # an earlier call's draws


@dataclass
class Intent:
    """What this rank means to do."""

    request: CallRequest | None
    tensors: list[Tensor]
    parameters: Sequence[Tensor]
    sync: bool
    way: Way = Way.NEW
    buffers_due: bool = False
    weights: Sequence[history.Sketch] = ()
    of_a_part: bool = False  # the call of the whole model has settled what concerns all of it


@dataclass
class Agreed:
    on_any: int  # flags
    on_all: int
    way: Way
    obstacle: str | None  # to running a program
    hinders_parts: bool  # that obstacle
    alike: bool  # the ranks' calls are of one kind and size
    builds: bool  # a rank lacks a program, or theirs do not go together
    slot: int | None  # of the CUDA graphs' memory
    replays: bool  # every rank has the call's graphs there


def agree(job: Job, intent: Intent) -> Agreed:
    """Collective, and all ranks come to the same."""
    return conclude(job, intent, history.agree(job.ranks, "a forward call", offer(job, intent), wait=False))


def offer(job: Job, intent: Intent) -> tuple[int, ...]:
    plan, request, gradients, trains = job.plan, intent.request, job.gradients, torch.is_grad_enabled()
    flags = (
        CallFlag.SYNC * intent.sync
        + CallFlag.DUE * intent.buffers_due
        + CallFlag.TRAINS * trains
        + CallFlag.HOOKED * (trains and plan.replicas > 1 and has_hooks(intent.parameters))
        + CallFlag.OWN_GRADIENTS * bool(gradients.own and not intent.of_a_part)
    )
    sizes = traffic = ready = captured_at = batch = 0
    if request is not None:
        flags += (
            CallFlag.ASKS
            + CallFlag.WILLING * (request.willing or request.entry is not None or request.way is not Way.NEW)
            + CallFlag.REFUSED * bool(request.refusal)
            + CallFlag.CHANGED * bool(request.changed)
            + CallFlag.STEADY * request.is_steady
            + CallFlag.COMPILES * request.is_due
            + CallFlag.RECORDS * request.records
            + CallFlag.CANNOT_REPEAT * request.cannot_repeat
        )
        sizes, batch = hash((request.held.digest, request.numbers[: request.kind.dims])), hash(request.numbers)
        if (runner := request.runner) is not None:
            traffic, captured_at, means = runner.traffic, runner.captured_at, job.reduces(intent.sync)
            ready = runner.recording.ready(runner.executor, means or not runner.means) if request.records else 0
    is_shared = plan.replicas < job.ranks.world.size and not intent.of_a_part
    batch = checksum(intent.tensors) ^ sizes ^ batch if is_shared else 0
    intent.weights = norms_of(intent.parameters) if job.crosses and not job.splits else []
    words, sums = flags + (intent.way << WAY_SHIFT), history.checksum_of(intent.weights)
    return sizes, traffic, words, batch, sums, job.pool.leased, ready, captured_at


def conclude(job: Job, intent: Intent, rows: list[tuple[int, ...]]) -> Agreed:
    """From every rank's offer. Collective."""
    plan, request, gradients = job.plan, intent.request, job.gradients
    sizes, traffics, words, batches, sums, leased, readies, captures = zip(*rows, strict=True)
    refuse_mixed_batches(batches, plan.replicas)
    on_any, on_all = functools.reduce(operator.or_, words), functools.reduce(operator.and_, words)
    if (on_any ^ on_all) & CallFlag.SYNC:
        raise LayerwiseError("Only some ranks are inside `no_sync`. Enter it on all of them or on none.")
    slot = job.pool.settle(functools.reduce(operator.or_, leased))
    replays = slot is not None and all(own >> slot & 1 for own in readies) and len(set(captures)) == 1
    gradients.irregular |= bool(on_any & CallFlag.OWN_GRADIENTS)
    if on_any & CallFlag.TRAINS and not intent.of_a_part and gradients.hooked != bool(on_any & CallFlag.HOOKED):
        gradients.hooked, replays = not gradients.hooked, False
    ways = {Way(word >> WAY_SHIFT) for word in words}
    way = max(ways) if len(ways) == 1 or min(ways) > Way.PLAIN else Way.NEW
    builds = request is not None and (len(set(traffics)) > 1 or not traffics[0]) and not on_all & CallFlag.REFUSED
    obstacle, hinders_parts = None, True
    if len(set(sums)) > 1 and weights_differ(job, intent.weights):
        obstacle = "the ranks' weights differ"
    elif (on_any ^ on_all) & (CallFlag.ASKS | CallFlag.TRAINS * bool(request)):
        obstacle = "the ranks' arguments or modes differ"
    elif on_any & CallFlag.HOOKED and not job.is_data_parallel:
        obstacle, hinders_parts = HOOKED, False
    elif way is Way.PLAIN:
        obstacle, hinders_parts = REPEATS, False
    elif request and builds and not on_all & CallFlag.WILLING:
        changed = request.changed
        obstacle = f"what it reads keeps changing: {changed}" if changed else "its shapes keep changing"
        hinders_parts = not on_any & CallFlag.CHANGED
    builds, hinders_parts = builds and not obstacle, hinders_parts and bool(obstacle)
    replays = replays and not builds and not on_any & CallFlag.COMPILES
    return Agreed(on_any, on_all, way, obstacle, hinders_parts, len(set(sizes)) == 1, builds, slot, replays)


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
