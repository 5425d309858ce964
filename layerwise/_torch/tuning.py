"""Chooses among the variants of a Triton kernel on its first run, within a budget of memory.

Inductor's own way copies each tensor that the kernel changes for every trial, and always takes a buffer to flush the
cache with. It also makes a hundred trials of each variant, where the least of a few is as good.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerwise._torch.modules import patched

TUNING_TRIALS = 12
MOST_SPILLS = 16  # registers, above which Inductor rules a variant out
LAUNCH_CYCLES = 100_000  # the GPU idles this long before each trial, so that its launch is already queued


def tuning_within(memory_bytes: float) -> contextlib.AbstractContextManager[None]:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    stock: Callable[..., Any] = CachingAutotuner.benchmark_all_configs

    def benchmark(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kernel.device_props.type != "cuda" or kernel.custom_kernel or kernel.reset_to_zero_arg_names or kwargs:
            return stock(kernel, *args, **kwargs)
        changed = [
            arg for name, arg in zip(kernel.fn.arg_names, args, strict=False) if name in kernel.mutated_arg_names
        ]
        sound = [launcher for launcher in kernel.launchers if (launcher.n_spills or 0) <= MOST_SPILLS]
        seconds = time_variants(sound or kernel.launchers, args, changed, memory_bytes)
        return {launcher: seconds.get(launcher, math.inf) for launcher in kernel.launchers}

    return patched(CachingAutotuner, "benchmark_all_configs", benchmark)


def time_variants(launchers: list[Any], args: Sequence[Any], changed: list[Tensor], limit_bytes: float) -> Any:
    """The least time of each. The tensors in `changed` are left as they were."""
    stream = torch.cuda.current_stream()
    flush = spare_bytes(torch.cuda.get_device_properties(stream.device).L2_cache_size, stream.device, limit_bytes)
    kept = []
    for tensor in changed:
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        place = tensor.as_strided([span + 1 if tensor.numel() else 0], [1]).view(torch.uint8)
        room = spare_bytes(place.numel(), stream.device, limit_bytes)
        kept.append((place, place.cpu() if room is None else room.copy_(place), tensor.is_floating_point()))
    trials = []
    for launcher in launchers * TUNING_TRIALS:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(LAUNCH_CYCLES)
        if flush is not None:
            flush.zero_()
        start.record(stream)
        launcher(*args, stream=stream.cuda_stream)
        stop.record(stream)
        trials.append((launcher, start, stop))
        for place, before, is_floating in kept:
            if before.is_cuda or not is_floating:  # an index that drifts could leave its tensor
                place.copy_(before)
    for place, before, _ in kept:
        place.copy_(before)
    stream.synchronize()
    return {own: min(a.elapsed_time(b) for launcher, a, b in trials if launcher is own) for own in launchers}


def spare_bytes(count: int, device: torch.device, limit_bytes: float) -> Tensor | None:
    if torch.cuda.memory_reserved(device) + count > limit_bytes:
        return None
    try:
        return torch.empty(count, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return None
