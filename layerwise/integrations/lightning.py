"""A Lightning strategy, with layerwise where `DDPStrategy` would put DDP.

Its only private hooks are the keywords and the communication hook that `DDPStrategy` keeps for DDP.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from layerwise._torch import patched
from layerwise.errors import LayerwiseError
from layerwise.integrations.weights import make_whole, on_the_host, waits_on_the_host
from layerwise.launch.ddp import DistributedDataParallel

MUTED = ("log", "log_dict", "manual_backward", "clip_gradients", "toggle_optimizer", "untoggle_optimizer")


class Steps(nn.Module):
    """Its forward is one of a LightningModule's steps. That runs eagerly, and the modules that it calls are parts."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return step(*args, **kwargs)


class ParallelSteps(DistributedDataParallel):
    def plan_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Planning tries the step out, which must neither log nor train."""
        task: Any = self.module.module
        with contextlib.ExitStack() as stack:
            for name in MUTED:
                stack.enter_context(patched(task, name, nothing))
            stack.enter_context(patched(task.trainer.strategy, "optimizer_step", call_closure))
            super().plan_for(args, kwargs)

    def expect_backward(self) -> None:
        """Under manual optimization a step may run several, and each ends with the mean."""
        self._router.job.gradients.expect_eager(list(self.parameters()), self.require_backward_grad_sync)

    def register_comm_hook(self, state: object, hook: object) -> None:
        raise LayerwiseError('With `ddp_comm_hook`, no plan would run. Remove the hook, or use strategy="ddp".')


def nothing(*_: Any, **__: Any) -> None:
    pass


def call_closure(optimizer: Optimizer, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
    return closure()


class Strategy(DDPStrategy):  # type: ignore[misc]
    """`layerwise` holds the options of `parallelize`. `fit` plans at its first step, and leaves a plain model."""

    def __init__(self, *args: Any, layerwise: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layerwise = dict(layerwise or {})
        self.parallel: ParallelSteps | None = None

    def model_to_device(self) -> None:
        fits = self.lightning_module.trainer.state.fn == "fit"
        if not (fits and waits_on_the_host(self.lightning_module, self.root_device, self.layerwise)):
            super().model_to_device()

    def configure_ddp(self) -> None:
        steps = Steps(self.lightning_module)
        self.parallel = ParallelSteps(steps, [self.root_device], **self._ddp_kwargs, **self.layerwise)
        if not self.lightning_module.automatic_optimization:  # DDP then sees every step as one under `no_sync`
            self.parallel.broadcast_buffers = False
        if self._ddp_comm_hook is not None:
            self.parallel.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)

    @property
    def distributed_sampler_kwargs(self) -> Any:
        if self.parallel is None:
            return super().distributed_sampler_kwargs
        return {"num_replicas": self.parallel.replicas, "rank": self.parallel.replica}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            return self._step(self.lightning_module.training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.val_step_context():
            return self._step(self.lightning_module.validation_step, args, kwargs)

    def _step(self, step: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.parallel is None:
            return step(*args, **kwargs)
        self.parallel.module.training = self.lightning_module.training
        return self.parallel(step, *args, **kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self.parallel is not None and self.parallel.is_planned and not self.lightning_module.automatic_optimization:
            self.parallel.expect_backward()

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.nullcontext() if self.parallel is None else self.parallel.no_sync():
            yield

    def lightning_module_state_dict(self) -> Any:
        return on_the_host(super().lightning_module_state_dict(), self.is_global_zero)

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        return on_the_host(super().optimizer_state(optimizer), self.is_global_zero)

    def on_exception(self, exception: BaseException) -> None:
        self.parallel = None  # the other ranks may never come to gather the weights

    def teardown(self) -> None:
        if self.parallel is not None:
            make_whole(self.lightning_module, self.optimizers)
            self.parallel = None
            gc.collect()  # its hooks on the model, and its memory, go with it
        super().teardown()
