"""The module that `parallelize` returns."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.algorithms.join import Join

from layerwise._torch import DDP_IGNORES
from layerwise.errors import LayerwiseError
from layerwise.runtime.module.job import Job
from layerwise.runtime.module.own.handover import Handover
from layerwise.runtime.module.router import WRAPPED_AGAIN, Router
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.split.whole import is_gathered

# Other wrappers give themselves away by asking for these, before they have changed anything.
ASKED_BY = {
    DDP_IGNORES: WRAPPED_AGAIN.format("DistributedDataParallel"),
    "accepts_loss_kwargs": (
        "transformers' Trainer cannot train a parallel model: it would scale the loss for another model, wrap it in "
        "DDP and save weights that do not load. "
        "Give the plain model to `layerwise.integrations.transformers.Trainer`."
    ),
}


class ParallelModule(nn.Module):
    def __init__(self, module: nn.Module, job: Job) -> None:
        super().__init__()
        self.module, self.plan, self.ranks = module, job.plan, job.ranks
        self.training = module.training
        self.replicas = job.plan.replicas
        self.replica = job.ranks.rank * self.replicas // job.ranks.world.size
        self.require_backward_grad_sync = True
        self._router = router = Router(module, job)
        self._handover = Handover(self)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._handover.is_on:
                return self._handover(args, kwargs)
            if torch.compiler.is_compiling():  # the programs are compiled already
                return torch.compiler.disable(router.__call__)(args, kwargs, self.require_backward_grad_sync)
            return router(args, kwargs, self.require_backward_grad_sync)

        with contextlib.suppress(TypeError, ValueError):  # trainers read the signature to pick a batch's columns
            forward.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
        self.forward = forward

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParallelModule":
        if is_gathered(self.module):
            raise LayerwiseError("Inside `gathered`, copy the plain model that it gives, not the parallel one.")
        router, module = self._router, copy.deepcopy(self.module, memo)
        job = Job.of(module, self.plan, self.ranks, router.job.setup, router.noticeboard.name_for_a_copy())
        job.warned |= router.job.warned
        other = memo[id(self)] = ParallelModule(module, job)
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

    @contextlib.contextmanager
    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Iterator[None]:
        """As DDP's, for ranks with different numbers of batches."""
        settings: dict[str, Any] = {"divide_by_initial_world_size": divide_by_initial_world_size}
        joinables: list[Any] = [self]
        if not enable or self.ranks.world.size == 1:
            yield
            return
        try:
            with Join(joinables, enable, throw_on_early_termination, **settings):
                self._handover.ddp()
                yield
        finally:
            self._handover.end_join()

    def join_hook(self, **settings: Any) -> Handover:
        """With the two properties below, this is what torch's `Join` asks of a model."""
        self._handover.end_join()
        self._handover.join_settings = settings
        return self._handover

    @property
    def join_device(self) -> torch.device:
        return self.ranks.device

    @property
    def join_process_group(self) -> Any:
        return self.ranks.world.group

    def register_comm_hook(self, state: object, hook: object) -> None:
        if self.ranks.world.group is not None:
            self._handover.register(state, hook)

    def unlike_ddp(self) -> str | None:
        """Why torch's DDP could not run this model."""
        if self.replicas != self.ranks.world.size:
            return "several ranks share a batch"
        job = self._router.job
        if job.splits:
            return "the plan cuts parameters"
        return "that would not fit in `memory`" if job.setup.eager_bytes > self.plan.memory_bytes else None

    def measurements(self) -> dict[str, Any]:
        """What was seen on the GPU of the latest call's CUDA graphs; empty if it has none."""
        return next(
            (runner.recording.measurements() or runner.by_size.measurements() for runner in self.programs()[-1:]), {}
        )

    def release_graphs(self, streams: int | None = None) -> None:
        """Frees the CUDA graphs' memory. The next call captures them again, on `streams` streams if given."""
        for server in self._router.servers():
            server.release_graphs(streams)

    def retune(self) -> None:
        """The next call times the kernels and chooses the streams again, as after a start on a busy GPU."""
        for server in self._router.servers():
            server.retune()

    def programs(self) -> list[Runner]:
        """The programs built so far, the parts' first, and of each module the most recently used last."""
        return [runner for server in self._router.servers() for runner in server.programs.runners()]


def router_of(model: ParallelModule) -> Router | None:
    """None until the model has a plan, and while torch's DDP runs it."""
    return None if vars(model)["_handover"].is_on else vars(model).get("_router")
