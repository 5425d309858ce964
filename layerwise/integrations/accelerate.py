"""accelerate's `Accelerator`, with layerwise where it would put DDP."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
from accelerate.utils import DistributedType, recursively_apply
from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.integrations.weights import is_split, on_the_host, waits_on_the_host, whole_states
from layerwise.launch.api import replicas_for
from layerwise.launch.ddp import DistributedDataParallel
from layerwise.runtime.module.parallel import ParallelModule
from layerwise.runtime.optimizers import accept_whole_state
from layerwise.runtime.split.tensor import local

SERVED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`layerwise` holds the options of `parallelize`. Each model plans at its first training call."""

    def __init__(self, *args: Any, layerwise: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._counts_replicas = False
        super().__init__(*args, **kwargs)
        if self.distributed_type not in SERVED or self.torch_device_mesh is not None:
            raise LayerwiseError(
                f"layerwise takes DDP's place, and cannot be combined with {self.distributed_type.value} or a "
                "`parallelism_config`. Turn those off."
            )
        self.layerwise = dict(layerwise or {})
        self.replicas = replicas_for(self.layerwise, self.num_processes)
        self.ranks_per_replica: int = self.num_processes // self.replicas
        self._parallel: dict[nn.Module, DistributedDataParallel] = {}
        if self.ranks_per_replica > 1:
            if self.dataloader_config.dispatch_batches:
                raise LayerwiseError("`dispatch_batches` gives each rank its own batch. Turn it off for `replicas`.")
            self.dataloader_config.dispatch_batches = False

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        plain = model.module if isinstance(model, ParallelModule) else model
        trainable = any(parameter.requires_grad for parameter in plain.parameters())
        trains = trainable and not evaluation_mode
        if is_split(plain) or (trains and waits_on_the_host(plain, self.device, self.layerwise)):
            device_placement = False
        prepared = super().prepare_model(plain, device_placement, evaluation_mode=True)  # all but DDP
        if plain is not model or not trains:
            return model if trainable or plain is not model else prepared  # which may be under `torch.compile`
        if plain not in self._parallel:
            arguments = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
            self._parallel[plain] = DistributedDataParallel(plain, [self.device], **arguments, **self.layerwise)
            if self.ddp_handler:
                self.ddp_handler.register_comm_hook(self._parallel[plain])
        return self._parallel[plain]

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(model.module if isinstance(model, ParallelModule) else model, *args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        self._parallel.clear()
        return super().free_memory(*objects)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *args, **kwargs)
        accept_whole_state(prepared.optimizer)
        return prepared

    # Checkpoints are accelerate's own, with whole tensors. Under a plan that splits, every rank must make these calls.

    @property
    def _writes(self) -> bool:
        on_each_node = self.project_configuration.save_on_each_node
        return bool(self.is_local_main_process if on_each_node else self.is_main_process)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """As under FSDP, it is empty on a rank that does not write, if the model is split."""
        state = on_the_host(super().get_state_dict(model, unwrap), self._writes)
        return state if self._writes or not is_split(model) else {}

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with whole_states([prepared.optimizer for prepared in self._optimizers], self._writes):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        def show_shards(models: list[Any], _: str) -> None:
            models[:] = [ShardsOnly(model) if is_split(model) else model for model in models]

        with self.register_load_state_pre_hook(show_shards):  # after the user's hooks
            return super().load_state(*args, **{"map_location": "cpu", **kwargs})

    # The ranks of one replica get the same batches, and count once in metrics and schedules.

    @contextlib.contextmanager
    def _by_replica(self) -> Iterator[None]:
        self._counts_replicas = True
        try:
            yield
        finally:
            self._counts_replicas = False

    @property
    def num_processes(self) -> Any:
        return self.replicas if self._counts_replicas else super().num_processes

    @property
    def process_index(self) -> Any:
        return super().process_index // (self.ranks_per_replica if self._counts_replicas else 1)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        with self._by_replica():
            return super().prepare_data_loader(*args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        def firsts(rows: Tensor) -> Any:
            return rows.unflatten(0, (self.replicas, self.ranks_per_replica, -1))[:, 0].flatten(0, 1)

        gathered = super().gather(tensor)
        return recursively_apply(firsts, gathered) if self._counts_replicas and self.ranks_per_replica > 1 else gathered

    def gather_replicas(self, tensor: Any) -> Any:
        """`gather`, with each replica's tensors once."""
        with self._by_replica():
            return self.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.process_index % self.ranks_per_replica:
            try:
                recursively_apply(id, input_data, error_on_other_type=True)
            except TypeError:
                use_gather_object = True
            input_data = [] if use_gather_object else input_data  # the ranks' lists are joined
        with self._by_replica():
            return super().gather_for_metrics(input_data, use_gather_object)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self.ranks_per_replica > 1 and prepared.step_with_optimizer and not prepared.split_batches:
            prepared.split_batches = True  # so that it takes one step, and not one for each rank
            prepared.step = functools.partial(self._step_for_each_replica, prepared.scheduler, prepared.step)
        return prepared

    def _step_for_each_replica(self, scheduler: Any, step: Any, *args: Any, **kwargs: Any) -> None:
        for _ in range(self.replicas if self.sync_gradients else 1):
            if scheduler.last_epoch < getattr(scheduler, "total_steps", float("inf")):
                step(*args, **kwargs)


class ShardsOnly:
    """A split model as safetensors' loader needs it, which looks at the weights' memory to find those that are tied."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.load_state_dict = module, module.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        return {name: local(value) for name, value in self.module.state_dict().items()}
