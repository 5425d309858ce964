"""Runs a module's constructor again, where the module keeps every argument of it as an attribute of the same name."""

import contextlib
import inspect
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerwise.runtime.weights.audit import is_copy, versions
from layerwise.runtime.weights.initialisers import Address, is_hugging_face, places_of, seeded


def repeats(part: nn.Module) -> bool:
    """Whether its constructor makes the same module again, with as many writes to each tensor."""
    if (arguments := _arguments(part)) is None:
        return False
    try:
        with torch.device("meta"), _keeping_generators(0):
            twin = type(part)(**arguments)
    except Exception:  # an attribute is not the argument that it is named after
        return False
    if _outline(twin) != _outline(part):
        return False
    tensors = places_of(part)
    own, theirs = versions(tensors), versions(places_of(twin))
    moved = (place for place, tensor in tensors.items() if not isinstance(tensor, nn.Parameter) and not own[place])
    return is_copy(tensors) or own | {place: theirs[place] for place in moved} == theirs


def rebuild(part: nn.Module, seed: int) -> dict[Address, Tensor]:
    """The tensors of a module that `repeats`, on the CPU."""
    with torch.device("cpu"), torch.enable_grad(), _keeping_generators(seed):
        return places_of(type(part)(**_arguments(part) or {}))


def _arguments(part: nn.Module) -> dict[str, Any] | None:
    arguments = {}
    for name, parameter in inspect.signature(type(part).__init__).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            if not is_hugging_face(part):  # a Hugging Face model follows from its config
                return None
        elif name not in ("self", "device", "dtype"):
            if name not in vars(part) and not (is_hugging_face(part) and name != "config"):
                return None
            if name in vars(part):
                arguments[name] = vars(part)[name]
    return None if any(isinstance(value, Tensor) for value in arguments.values()) else arguments


def _outline(module: nn.Module) -> tuple[object, ...]:
    """The classes, settings, shapes and ties."""

    def settings(part: nn.Module) -> dict[str, str]:
        plain = {k: v for k, v in vars(part).items() if isinstance(v, int | float | str) and not k.startswith("_")}
        return {k: repr(v) for k, v in plain.items() if k not in ("training", "gradient_checkpointing")}

    tensors, firsts = places_of(module), dict[int, Address]()
    shapes = {place: (t.shape, firsts.setdefault(id(t), place)) for place, t in tensors.items()}
    return shapes, [(path, type(part).__qualname__, settings(part)) for path, part in module.named_modules()]


@contextlib.contextmanager
def _keeping_generators(seed: int) -> Iterator[None]:
    """Only rank 0 comes here, and ranks that were seeded alike must stay so."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with seeded(seed, torch.device("cpu")):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
