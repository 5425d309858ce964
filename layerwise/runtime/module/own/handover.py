"""`join` and communication hooks act on DDP's own buckets, so while either is in use torch's DDP serves the calls."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed.algorithms.join import JoinHook

from layerwise import _torch
from layerwise.errors import FallbackWarning, LayerwiseError

REMEDIES = {
    "`join`": "Give every rank the same number of batches, as `DistributedSampler` does",
    "a communication hook": "Remove the hook",
}


class Handover(JoinHook):
    """`model` is a parallel model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.hooked = False
        self.join_settings: Mapping[str, Any] | None = None  # from the making of a `Join` to its end
        self._ddp: Any = None
        self._hook: Any = None  # its own for `Join`

    @property
    def is_joining(self) -> bool:
        return self.join_settings is not None and _torch.join_is_enabled(self.model)

    @property
    def is_on(self) -> bool:
        return self.hooked or self.is_joining

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        ddp = self.ddp()
        ddp.require_backward_grad_sync = self.model.require_backward_grad_sync
        return ddp(*args, **kwargs)

    def ddp(self, cause: str = "`join`") -> Any:
        model = self.model
        if self._ddp is None:
            if obstacle := model.unlike_ddp():
                raise LayerwiseError(
                    f"{cause[0].upper()}{cause[1:]} needs plain data parallelism, but {obstacle}. {REMEDIES[cause]}, "
                    'or plan with strategy="data".'
                )
            warnings.warn(f"With {cause}, torch's DDP runs the model, without its plan.", FallbackWarning, stacklevel=2)
            device = model.ranks.device
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch renames `broadcast_buffers`
                self._ddp = _torch.StockDdp(
                    model.module,
                    [device] if device.type == "cuda" else None,
                    broadcast_buffers=getattr(model, "broadcast_buffers", True),
                    init_sync=False,
                    find_unused_parameters=getattr(model, "find_unused_parameters", True),
                )
        _torch.join_as(self._ddp, model if self.is_joining else None)
        if self.join_settings is not None and self._hook is None:
            with _torch.in_ddps_place(_torch.StockDdp):  # it looks up its class by the name that `run` gives away
                self._hook = self._ddp.join_hook(**self.join_settings)
        return self._ddp

    def register(self, state: object, hook: Any) -> None:
        self.ddp("a communication hook").register_comm_hook(state, hook)
        self.hooked = True

    def main_hook(self) -> None:
        """For each call of the others that this rank has no batch for."""
        self.ddp()
        self._hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self.ddp()
        self._hook.post_hook(is_last_joiner)
        self.end_join()

    def end_join(self) -> None:
        self.join_settings = self._hook = None
        if self._ddp is not None and not self.hooked:
            _torch.detach_ddp(self._ddp)
            self._ddp = None
