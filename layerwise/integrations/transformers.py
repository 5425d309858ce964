"""transformers' `Trainer`, with layerwise where it would put DDP.

Its only private hooks are `_move_model_to_device`, `_save_optimizer_and_scheduler`, and the name `Accelerator` in its
module.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
import transformers
import transformers.trainer
from torch import Tensor, nn

from layerwise._torch import patched
from layerwise.errors import LayerwiseError
from layerwise.integrations.accelerate import Accelerator
from layerwise.integrations.weights import is_split, waits_on_the_host, whole_states, whole_weights
from layerwise.runtime.split.whole import gathered


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`layerwise` holds the options of `parallelize`. To extend another trainer, put this class first in the bases."""

    def __init__(self, *args: Any, layerwise: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self.layerwise = dict(layerwise or {})
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1:
            raise LayerwiseError(
                f"This process sees {self.args.n_gpu} GPUs, so Trainer would use DataParallel. Start the script with "
                "torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
            )

    def create_accelerator_and_postprocess(self) -> None:
        with patched(transformers.trainer, "Accelerator", functools.partial(Accelerator, layerwise=self.layerwise)):
            super().create_accelerator_and_postprocess()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not is_split(model) and not waits_on_the_host(model, device, self.layerwise):
            super()._move_model_to_device(model, device)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.layerwise.get("plan") is None and self._reads_only_the_loss():
            self.accelerator.layerwise.setdefault("outputs", ("loss",))
        return super().train(*args, **kwargs)

    def _reads_only_the_loss(self) -> bool:
        methods = ("training_step", "compute_loss")
        stock = all(getattr(getattr(self, n), "__func__", None) is getattr(transformers.Trainer, n) for n in methods)
        by_key = getattr(getattr(self.model, "config", None), "return_dict", False)
        is_theirs = type(self.model).__module__.startswith(("transformers.", "peft."))  # another may return a tuple
        return stock and is_theirs and by_key and self.label_smoother is None and self.compute_loss_func is None

    def get_total_train_batch_size(self, args: Any) -> Any:
        return super().get_total_train_batch_size(args) // self.accelerator.ranks_per_replica

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Each rank generates for as long as its own batch needs, which takes whole weights."""
        if self.gather_function == self.accelerator.gather:  # Seq2SeqTrainer's choice
            self.gather_function: Any = self.accelerator.gather_replicas
        generates = getattr(self.args, "predict_with_generate", False) and is_split(self.model)
        with gathered(self.model_wrapped) if generates else contextlib.nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with whole_weights(self.model, self.args.should_save, functools.partial(is_saved, self.model)):
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # within accelerate's wrapper
        with whole_states([optimizer], self.args.should_save):
            super()._save_optimizer_and_scheduler(*args, **kwargs)


def is_saved(model: Any, name: str, parameter: Tensor) -> bool:
    """Of the frozen weights, peft saves at most an adapter's, biases, and embeddings that were adapted or resized."""
    adapters = getattr(model, "peft_config", None)
    if not adapters or parameter.requires_grad or parameter.ndim < 2 or adapters.keys() & name.split("."):
        return True
    embeddings = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    return any(parameter is each for layer in embeddings if layer is not None for each in layer.parameters())
