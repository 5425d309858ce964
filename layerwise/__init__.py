"""Per-layer data, model and hybrid parallelism for unmodified PyTorch models."""

from layerwise import clock as _clock  # noqa: F401
from layerwise.errors import FallbackWarning, LayerwiseError
from layerwise.graph.check import check_rule
from layerwise.graph.factors import Rule, Span, rule
from layerwise.launch.api import find_plan, parallelize
from layerwise.launch.ddp import DistributedDataParallel
from layerwise.plan import Plan
from layerwise.runtime.checkpoint import load, save
from layerwise.runtime.ranks import restarts as _restarts
from layerwise.runtime.split.whole import full_state_dict, gathered
from layerwise.runtime.step.train import train_step

__all__ = [
    "DistributedDataParallel", "FallbackWarning", "LayerwiseError", "Plan", "Rule", "Span", "check_rule", "find_plan",
    "full_state_dict", "gathered", "load", "parallelize", "rule", "save", "train_step",
]  # fmt: skip

_restarts.prepare()
