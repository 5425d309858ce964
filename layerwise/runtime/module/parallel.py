"""The module that `parallelize` returns."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from layerwise import _torch
from layerwise._torch import DDP_IGNORES
from layerwise.errors import LayerwiseError
from layerwise.plan import Plan
from layerwise.runtime.module.router import Router, Setup
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.whole import is_gathered

WRAPPED_AGAIN = (
    "A parallel model takes DDP's place, so it cannot be wrapped in {} again. Give the plain model to whatever "
    "wraps it, or call the parallel model in a loop of your own."
)
# Other wrappers give themselves away by asking for these, before they have changed anything.
ASKED_BY = {
    DDP_IGNORES: WRAPPED_AGAIN.format("DistributedDataParallel"),
    "accepts_loss_kwargs": (
        "transformers' Trainer cannot train a parallel model: it would scale the loss for another model, wrap it in "
        "DDP and save weights that do not load. Give the Trainer the plain model, or train in a loop of your own."
    ),
}


class ParallelModule(nn.Module):
    def __init__(self, module: nn.Module, plan: Plan, ranks: Ranks, setup: Setup, name: str | None = None) -> None:
        super().__init__()
        self.module, self.plan, self.ranks = module, plan, ranks
        self.training = module.training
        self.replicas = plan.replicas
        self.replica = ranks.rank * plan.replicas // ranks.world.size
        self.require_backward_grad_sync = True
        self._router = Router(module, plan, ranks, setup, name)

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
        router, module = self._router, copy.deepcopy(self.module, memo)
        other = ParallelModule(module, self.plan, self.ranks, router.setup, router.noticeboard.name_for_a_copy())
        other._router.warned |= router.warned
        memo[id(self)] = other
        return other

    def __getattr__(self, name: str) -> Any:
        if name in ASKED_BY:
            raise LayerwiseError(ASKED_BY[name])
        return super().__getattr__(name)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise LayerwiseError(WRAPPED_AGAIN.format("DataParallel"))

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
            "graph_bytes": self._router.job.pool.size_bytes,
            "kernels": kernels,
            **by_count,
        }

    def release_graphs(self, streams: int | None = None) -> None:
        """Frees the CUDA graphs' memory. The next call captures them again, on `streams` streams if given."""
        if self._router.job.pool.leased:
            raise LayerwiseError("A forward is still waiting for its backward. Release the graphs between steps.")
        self._router.job.pool.release()
        for graphed in self._router.job.pool.members:
            graphed.streams = streams or graphed.streams

    def retune(self) -> None:
        """The next call times the kernels and chooses the streams again, as after a start on a busy GPU."""
        self.release_graphs()
        for runner in self.programs():
            runner.graphed, runner.recordings = {}, 0

    def programs(self) -> list[Runner]:
        """The programs built so far, the most recently used last."""
        return self._router.programs.runners()

    def warn(self, message: str) -> None:
        self._router.job.warn(message)

    def _forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_gathered(self.module):
            return self.module(*args, **kwargs)
        if self._router.job.splits and _torch.inside_ddp():  # as part of a larger module
            raise LayerwiseError(WRAPPED_AGAIN.format("DistributedDataParallel"))
        return self._router(args, kwargs, self.require_backward_grad_sync)
