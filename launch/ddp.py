"""A class with the signature of torch's `DistributedDataParallel`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.launch.api import device_of, example_call, request_for
from layerwise.launch.deferred import DeferredModule
from layerwise.runtime.ranks.groups import join


class DistributedDataParallel(DeferredModule, _torch.DdpInsides):
    """`parallelize` without an example. Its options, `plan`, `cluster` and `weights` are keywords here too.

    DDP's arguments that only tune its own buckets and checks are accepted, and change nothing.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[int] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        **options: Any,
    ) -> None:
        example_call(module, (), None)
        refuse_lightning(module)
        if mixed_precision is not None:
            raise LayerwiseError("`mixed_precision` is not supported. Call the model under `torch.autocast` instead.")
        device = join(chosen_device(module, device_ids))
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        for name, part in (("process_group", process_group), ("device_mesh", device_mesh)):
            if part is not None and (part.size() != ranks or getattr(part, "ndim", 1) != 1):
                raise LayerwiseError(f"`{name}` must be one group of all {ranks} ranks, since a plan is for the job.")
        starts_alike = forward_sync_buffers is not None or broadcast_buffers is None or bool(broadcast_buffers)
        super().__init__(module, request_for(module, device, options), init_sync, starts_alike)
        self.broadcast_buffers = starts_alike if forward_sync_buffers is None else forward_sync_buffers
        self.device, self.device_type, self.dim = device, device.type, dim
        self.device_ids = [device.index] if device_ids and device.type == "cuda" else None
        self.output_device = self.device_ids and device.index
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self.ranks.world.group

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As DDP's, the copy joins the process group in which it is loaded. Split weights refuse by themselves."""
        again = functools.partial(DistributedDataParallel, init_sync=False, **self._request.options)
        return again, (self.module, self.device_ids, None, self.dim, self.broadcast_buffers)


def chosen_device(module: nn.Module, device_ids: Sequence[int | str | torch.device] | None) -> torch.device | None:
    """A model on the CPU or the meta device goes to the GPU in `device_ids`, shard by shard."""
    own = device_of(module, (), {})
    if not device_ids:
        return own
    if len(device_ids) > 1:
        raise LayerwiseError(f"`device_ids` is {list(device_ids)}, but a rank has one device. Start a rank for each.")
    (named,) = device_ids
    asked = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    if asked.type == "cuda" and not torch.cuda.is_available():
        raise LayerwiseError(f"`device_ids` names {asked}, but torch sees no GPU. Leave it out on the CPU.")
    if own is None or own.type == "cpu":
        return asked
    if asked not in (own, torch.device("cuda")):
        raise LayerwiseError(f"`device_ids` names {asked}, but the model is on {own}. Make them the same.")
    return own


def refuse_lightning(module: nn.Module) -> None:
    """Its DDP strategy needs DDP's reducer."""
    if vars(module).get("_trainer") is not None and "LightningModule" in (k.__name__ for k in type(module).__mro__):
        raise LayerwiseError(
            "Lightning's own strategies cannot train a parallel model. Give its Trainer "
            "`strategy=layerwise.integrations.lightning.Strategy()`."
        )
