"""The module that `parallelize` returns."""

import contextlib
import copy
import inspect
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from layerwise.errors import CaptureError, FallbackWarning, LayerwiseError
from layerwise.graph import trees
from layerwise.plan import Plan
from layerwise.runtime import fallback
from layerwise.runtime.accumulation import Unsynced
from layerwise.runtime.direct_uses import DirectUses
from layerwise.runtime.graphs import Pool
from layerwise.runtime.lanes import Links
from layerwise.runtime.parameters import SplitTensor
from layerwise.runtime.programs import MOST_OPTIMISED, Builder, Entry, Programs, digest
from layerwise.runtime.ranks import Ranks
from layerwise.runtime.runner import Job, Runner
from layerwise.runtime.state import is_gathered
from layerwise.runtime.streams import Rates
from layerwise.runtime.uncaptured import Uncaptured
from layerwise.units import format_bytes

MOST_REPLANS = 3
OUT_OF_MEMORY_STEP = 0.06  # of the peak, when all that is known is that it was too high
CALLS_BEFORE_OPTIMISING = 16  # for any call but the planned one: a short last batch is not worth compiling


@dataclass(frozen=True)
class Setup:
    builder: Builder
    rates: Rates
    example_shapes: list[torch.Size]


class ParallelModule(nn.Module):
    def __init__(self, module: nn.Module, plan: Plan, ranks: Ranks, setup: Setup) -> None:
        super().__init__()
        self.module, self.plan, self.ranks = module, plan, ranks
        self.training = module.training
        self.replicas = plan.replicas
        self.replica = ranks.rank * plan.replicas // ranks.world.size
        self.require_backward_grad_sync = True
        self._setup = setup
        self._is_data_parallel = plan.choices.is_data_parallel
        self._warned: set[str] = set()
        self._job = Job(
            ranks,
            Links.of(ranks),
            any(isinstance(parameter, SplitTensor) for parameter in module.parameters()),
            plan.fuse,
            plan.streams,
            plan.memory_bytes,
            bool(plan.options.get("memory")),
            setup.rates,
            self.warn,
            Pool(ranks.world),
            Unsynced(ranks),
            DirectUses(ranks.world),
        )
        self._programs = Programs(module, self._job, setup.builder, plan.compact)
        self._uncaptured = Uncaptured(module, ranks, plan.replicas) if plan.fallback else None

        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # the programs are compiled already
                return torch.compiler.disable(self._forward)(args, kwargs)
            return self._forward(args, kwargs)

        with contextlib.suppress(TypeError, ValueError):  # trainers read the signature to pick a batch's columns
            forward.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
        self.forward = forward

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParallelModule":
        if is_gathered(self.module):
            raise LayerwiseError("Inside `gathered`, copy the plain model that it gives, not the parallel one.")
        other = memo[id(self)] = ParallelModule(copy.deepcopy(self.module, memo), self.plan, self.ranks, self._setup)
        other._warned = set(self._warned)
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise LayerwiseError("A parallel model cannot be pickled. Save `layerwise.full_state_dict(model)` instead.")

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: gradients of the forwards made here are reduced by the next backward outside it."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LayerwiseError(
            "`join` is not supported, since a rank computes on the others' batches too. Give every rank the same "
            "number of batches, as `DistributedSampler` does."
        )

    def register_comm_hook(self, state: object, hook: object) -> NoReturn:
        raise LayerwiseError("Communication hooks are not supported, since the plan decides what is sent. Remove it.")

    def measurements(self) -> dict[str, Any]:
        """What was seen on the GPU of the latest call's CUDA graphs; empty if it has none.

        Seconds and bytes are by stream count, for forward and backward without the loss and the optimizer.
        """
        graphed = next((g for runner in self.programs()[-1:] for g in runner.graphed.values()), None)
        if graphed is None:
            return {}
        jobs = itertools.chain(*graphed.timetable.jobs)
        kernels = [
            (k.name, job.seconds) for k, job in zip(graphed.tape.forward + graphed.tape.backward, jobs, strict=True)
        ]
        by_count = {
            name: dict(getattr(graphed, name)) for name in ("predicted_seconds", "measured_seconds", "pool_bytes")
        }
        return {
            "streams": graphed.streams,
            "placed": graphed.placed,
            "graph_bytes": self._job.pool.size_bytes,
            "kernels": kernels,
            **by_count,
        }

    def release_graphs(self, streams: int | None = None) -> None:
        """Frees the CUDA graphs' memory. The next call captures them again, on `streams` streams if given."""
        if self._job.pool.leased:
            raise LayerwiseError("A forward is still waiting for its backward. Release the graphs between steps.")
        self._job.pool.release()
        for graphed in self._job.pool.members:
            graphed.streams = streams or graphed.streams

    def retune(self) -> None:
        """The next call times the kernels and chooses the streams again, as after a start on a busy GPU."""
        self.release_graphs()
        for runner in self.programs():
            runner.graphed, runner.recordings = {}, 0

    def programs(self) -> list[Runner]:
        """The programs built so far, the most recently used last."""
        return [entry.runner for entry in self._programs.entries.values() if entry.runner is not None]

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def _forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_gathered(self.module):
            return self.module(*args, **kwargs)
        world, plan, sync = self.ranks.world, self.plan, self.require_backward_grad_sync
        tensors: list[Tensor] = []
        entry, refusal = None, plan.fallback
        try:
            skeleton = trees.flatten((tuple(args), dict(kwargs)), tensors)
            if any(t.device != self.ranks.device or type(t) is SplitTensor for t in tensors) and not refusal:
                here = {id(t): t.full_tensor() if type(t) is SplitTensor else t.to(self.ranks.device) for t in tensors}
                tensors = [here[id(tensor)] for tensor in tensors]
                args, kwargs = trees.unflatten(skeleton, iter(tensors))
            entry = None if refusal else self._programs.entry(skeleton, tensors)
        except CaptureError as error:
            refusal = refusal or str(error)
        if world.size > 1 and self._is_data_parallel and not torch.is_grad_enabled() and not self.module.training:
            return self.module(*args, **kwargs)  # it needs no other rank, as under DDP
        if not self._agree(entry, tensors, args, kwargs) or entry is None or entry.runner is None:
            return self._fall_back(args, kwargs, refusal or self._cause(entry))
        runner = entry.runner
        whole, given = runner.given(tensors)
        due = not runner.optimised and self._worth_optimising(runner, tensors)
        if due:
            self._programs.optimised += 1
            runner.optimise(given)
        if self.ranks.device.type == "cuda":
            if (due or self._stale) and runner.optimised and not self._job.pool.busy:
                runner = entry.runner = self._record_within_budget(runner, given, sync)
            elif not runner.graphed:
                self._make_room(runner.program.peak_bytes)
        return trees.unflatten(runner.program.graph.skeleton, iter(runner(whole, given, sync)))

    def _agree(
        self, entry: Entry | None, tensors: list[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> bool:
        """Whether all ranks make the same kind of call, and have a program for it or have tried to build one."""
        world, pool = self.ranks.world, self._job.pool
        mine = (entry.digest, entry.serial, int(self._programs.worth_building(entry))) if entry else (0, 0, 0)
        flags = self.require_backward_grad_sync + 2 * self._moved(entry)
        batch = checksum(tensors) ^ mine[0] if self.replicas < world.size else 0
        rows = world.agree("a forward call", (*mine, flags, batch, pool.state))
        digests, serials, willing, all_flags, batches, pool_states = zip(*rows, strict=True)
        run = world.size // self.replicas
        if odd := [rank for rank in range(world.size) if batches[rank] != batches[rank - rank % run]]:
            raise LayerwiseError(
                f"Ranks {odd[0] - odd[0] % run} and {odd[0]} form one replica but passed different batches, or are "
                "in different modes. Give the sampler `model.replica` and `model.replicas`, and seed any augmentation "
                "by the replica."
            )
        if len({flag & 1 for flag in all_flags}) > 1:
            raise LayerwiseError("Only some ranks are inside `no_sync`. Enter it on all of them or on none.")
        pool.settle(pool_states)
        self._stale = any(flag & 2 for flag in all_flags)
        self._differs = len(set(digests)) > 1
        if entry is None or self._differs:
            return False
        if len(set(serials)) > 1 or not entry.serial:
            if not all(willing):
                return False
            self._programs.build(entry, args, kwargs)
        return True

    def _moved(self, entry: Entry | None) -> bool:
        runner = entry.runner if entry else None
        return runner is not None and runner.needs_recording(self.require_backward_grad_sync)

    def _cause(self, entry: Entry | None) -> str:
        if self._differs or entry is None:
            return "the ranks' shapes or modes differ"
        return entry.refusal or "its shapes or the model's attributes keep changing"

    def _worth_optimising(self, runner: Runner, tensors: list[Tensor]) -> bool:
        planned = [tensor.shape for tensor in tensors] == self._setup.example_shapes and bool(runner.program.backward)
        return self._programs.optimised < MOST_OPTIMISED and (planned or runner.calls >= CALLS_BEFORE_OPTIMISING)

    def _record_within_budget(self, runner: Runner, given: dict[Any, Tensor], sync: bool) -> Runner:
        """Measures what the graphs take, and plans the memory again if that is more than predicted and allowed."""
        job, limit_bytes = self._job, self.plan.memory_bytes
        for attempt in itertools.count():
            program = runner.program
            try:
                runner.record(given, sync)
                needed_bytes = job.pool.size_bytes + program.fixed_bytes
            except torch.OutOfMemoryError:
                if self.ranks.world.size > 1 or attempt == MOST_REPLANS:  # the others are in some collective
                    raise
                needed_bytes = int(limit_bytes + OUT_OF_MEMORY_STEP * program.peak_bytes)
            needed_bytes = max(self.ranks.world.exchange("capturing", needed_bytes))
            if needed_bytes <= limit_bytes:
                break
            job.pool.release()
            if attempt == MOST_REPLANS:
                raise LayerwiseError(
                    f"The compiled model takes {format_bytes(needed_bytes)} a device, and "
                    f"{format_bytes(limit_bytes)} is allowed. Raise `memory`."
                )
            target_bytes = 0.99 * program.peak_bytes - (needed_bytes - limit_bytes)
            runner = Runner(self._setup.builder(program.source, target_bytes), self.module, job)
            runner.optimise(given)
        return runner

    def _make_room(self, needed_bytes: float) -> None:
        """A call without graphs cannot use their memory, so they go if both would not fit."""
        pool = self._job.pool
        if pool.size_bytes and not pool.busy and pool.size_bytes + needed_bytes > 0.9 * self.plan.memory_bytes:
            pool.release()

    def _fall_back(self, args: Sequence[Any], kwargs: Mapping[str, Any], cause: str) -> Any:
        plan, sync = self.plan, self.require_backward_grad_sync
        plain_bytes = (plan.baselines.get("data") or {}).get("peak_bytes", 0)
        if torch.is_grad_enabled() and plain_bytes > plan.memory_bytes:
            raise LayerwiseError(
                f"No program serves this call ({cause}), and the plain model would need about "
                f"{format_bytes(plain_bytes)} of the {format_bytes(plan.memory_bytes)} allowed. "
                "Remove the cause, or raise `memory`."
            )
        self.warn(fallback.message(cause))
        self._make_room(plain_bytes)
        if self._uncaptured is not None:
            return self._uncaptured(args, kwargs, sync)
        return fallback.call_plain(self.module, args, kwargs, self._job, plan.replicas, sync)


def checksum(tensors: Sequence[Tensor]) -> int:
    """Of the exact bytes, and of their order to within a row of 1,021."""
    sums = []
    for tensor in tensors:
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        whole = len(data) - len(data) % 1021
        rows = data[:whole].view(-1, 1021)
        parts = (rows.sum(0, dtype=torch.uint8), rows.sum(1, dtype=torch.uint8), data[whole:])
        sums.append((tuple(tensor.shape), torch.cat(parts).cpu().numpy().tobytes()))
    return digest(sums)
