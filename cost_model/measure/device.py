"""Times one rank's device, in about a second."""

import contextlib
import platform
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from layerwise.cost_model.cluster.device import Device
from layerwise.host_memory import usable_bytes

_BUFFER_BYTES = 64 * 2**20  # two of them outgrow the caches


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*:(.*)", Path("/proc/cpuinfo").read_text()):
            return model[1].strip()
    return platform.processor() or "CPU"


def measure_device(device: torch.device, per_node: int) -> Device:
    """Expects autocast to be off, and `device` to be current."""
    cuda = device.type == "cuda"
    with _fp32_precision("ieee"):
        fp64, fp32 = (_matmul_rate(device, dtype) for dtype in (torch.float64, torch.float32))
    with _fp32_precision("tf32"):
        tf32 = _matmul_rate(device, torch.float32) if cuda else fp32
    has_bf16 = not cuda or torch.cuda.is_bf16_supported(including_emulation=False)
    return Device(
        name=device_name(device),
        kind=device.type,
        memory_bytes=torch.cuda.mem_get_info(device)[1] if cuda else usable_bytes() // per_node,
        fp64_flops_per_second=fp64,
        fp32_flops_per_second=fp32,
        tf32_flops_per_second=tf32,
        fp16_flops_per_second=_matmul_rate(device, torch.float16),
        bf16_flops_per_second=_matmul_rate(device, torch.bfloat16) if has_bf16 else fp32,
        memory_bytes_per_second=2 * _copy_rate(device, device),
        host_bytes_per_second=_copy_rate(torch.device("cpu"), device) if cuda else _fresh_copy_rate(device),
        kernel_seconds=_kernel_seconds(device),
        source="measured",
        measured=True,
    )


def _best_seconds(work: Callable[[], object], device: torch.device, calls: int) -> float:
    """The best of five batches, since other jobs only ever add time."""
    synchronize = torch.get_device_module(device).synchronize
    work()
    times = []
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return min(times)


@contextlib.contextmanager
def _fp32_precision(precision: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = "none"  # it then follows `torch.backends.fp32_precision`, as it may have before
        if matmul.fp32_precision != before:
            matmul.fp32_precision = before


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    # Random values, since a GPU clocks higher on constant ones; and our own generator, to leave the user's alone.
    generator = torch.Generator(device).manual_seed(0)
    side, calls = (1024, 8) if device.type == "cuda" else (128, 1)
    best = 0.0
    while side * side * dtype.itemsize <= _BUFFER_BYTES:
        matrix = torch.randn(side, side, dtype=dtype, device=device, generator=generator)
        seconds = _best_seconds(partial(torch.mm, matrix, matrix.T, out=torch.empty_like(matrix)), device, calls)
        best = max(best, 2 * side**3 / seconds)
        if seconds > 1.5e-3:
            break
        side *= 2
    return best


def _copy_rate(origin: torch.device, device: torch.device) -> float:
    source = torch.ones(_BUFFER_BYTES // 4, dtype=torch.float32, device=origin, pin_memory=origin != device)
    target = torch.empty(source.shape, dtype=source.dtype, device=device)
    calls = 40 if origin.type == "cuda" else 1
    return _BUFFER_BYTES / _best_seconds(lambda: target.copy_(source, non_blocking=True), device, calls)


def _fresh_copy_rate(device: torch.device) -> float:
    source = torch.ones(_BUFFER_BYTES // 4, dtype=torch.float32, device=device)
    return _BUFFER_BYTES / _best_seconds(source.clone, device, 1)


def _kernel_seconds(device: torch.device) -> float:
    value, calls = torch.zeros(16, dtype=torch.float32, device=device), 500
    if device.type != "cuda":
        return _best_seconds(lambda: torch.add(value, value), device, calls)
    value.add_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog thread keeps polling
        for _ in range(calls):
            value.add_(1)
    return _best_seconds(graph.replay, device, 4) / calls
