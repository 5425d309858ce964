"""What `train`, `verify` and `bench` share: wrapping a model, its optimizer, and speaking once for all ranks."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from rich.console import Console
from torch import nn

from layerwise.errors import LayerwiseError
from layerwise.launch.api import parallelize
from layerwise.launch.models import zoo
from layerwise.launch.models.sources import ExampleCall
from layerwise.runtime.module.parallel import ParallelModule
from layerwise.runtime.ranks.groups import world


def console() -> Console:
    """Standard output on rank 0, and silence elsewhere."""
    return Console(markup=False, emoji=False, highlight=False, quiet=world().rank != 0)


@contextlib.contextmanager
def blaming_the_input() -> Iterator[None]:
    """Around a call of the plain model, whose failure is no fault of the plan."""
    try:
        yield
    except (LayerwiseError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise LayerwiseError(f"The model cannot run on this input: {zoo.summary(error)}. Check --input.") from error


def wrap(model: nn.Module, call: ExampleCall, options: Mapping[str, Any]) -> ParallelModule:
    """`parallelize`, except that a model which cannot run the call is refused now, and not at its first step."""
    args, kwargs = call
    with warnings.catch_warnings(record=True) as caught:
        parallel = parallelize(model, args, kwargs, **options)
    if parallel.plan.fallback:
        buffers = [buffer.clone() for buffer in model.buffers()]
        with torch.no_grad():
            with blaming_the_input():
                model(*args, **kwargs)
            for buffer, before in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(before)
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return parallel


def optimizer_name(model: ParallelModule, options: Mapping[str, Any]) -> str:
    return str(options.get("optimizer") or model.plan.options.get("optimizer", "adamw"))


def make_optimizer(name: str, model: nn.Module, rate: float, fused: bool = True) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise LayerwiseError("The model has no parameter to train.")
    return optimizer_for(name, parameters, rate, fused)


def optimizer_for(name: str, tensors: list[Any], rate: float, fused: bool) -> torch.optim.Optimizer:
    groups = [{"params": tensors}]  # unlike a plain list, a group may be empty
    if name == "adamw":
        return torch.optim.AdamW(groups, rate, fused=fused or None)
    return torch.optim.SGD(groups, rate, momentum=0.9 * (name == "momentum"), fused=fused or None)
