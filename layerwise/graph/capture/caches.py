"""A table that `forward` makes under `functools.cache` during a capture would stay fake for every later call."""

import functools
import gc
from typing import Any

from layerwise import _torch

CACHED: Any = type(functools.cache(len))
NEVER_CACHE_FAKES = ("torch.", "layerwise.", "sympy.", "typing")  # and have large caches
DEPTH = 4  # of containers, the cache's own among them


def holds_fake(item: object, depth: int) -> bool:
    inner = gc.get_referents(item) if depth and isinstance(item, dict | list | tuple | CACHED) else ()
    return type(item) is _torch.FakeTensor or any(holds_fake(each, depth - 1) for each in inner)


def forget_cached_fakes() -> None:
    """It searches the whole heap, so call it only if a fake tensor has outlived its capture."""
    for function in [item for item in gc.get_referrers(CACHED) if type(item) is CACHED]:
        exempt = str(getattr(function, "__module__", "")).startswith(NEVER_CACHE_FAKES)
        if not exempt and function.cache_info().currsize and holds_fake(function, DEPTH):
            function.cache_clear()
