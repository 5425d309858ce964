"""The module that `parallelize` returns."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from layerwise._torch import DDP_IGNORES
from layerwise.errors import LayerwiseError
from layerwise.runtime.module.job import Job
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

        def forward(*args: Any, **kwargs: Any) -> Any:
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

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LayerwiseError(
            "`join` is not supported, since a rank computes on the others' batches too. Give every rank the same "
            "number of batches, as `DistributedSampler` does."
        )

    def register_comm_hook(self, state: object, hook: object) -> NoReturn:
        raise LayerwiseError("Communication hooks are not supported, since the plan decides what is sent. Remove it.")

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
    """None until the model has a plan."""
    return vars(model).get("_router")
