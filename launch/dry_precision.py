"""The autocast of a dry run for GPUs: the precision that the caller means, under the rules that a GPU would follow."""

import ast
import contextlib
import gc
import inspect
import linecache
from collections.abc import Iterator
from types import FrameType

import torch

from layerwise import _torch
from layerwise.graph.capture.gpu_autocast import cuda_rules_on_cpu

HALVES = (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def dry_precision(device: torch.device) -> Iterator[list[str]]:
    """For a capture on `device`. The surrounding autocast may be CUDA's or the CPU's. Gives notes for the plan."""
    kind, notes = next(filter(torch.is_autocast_enabled, ("cuda", "cpu")), None), []
    if kind is None and _inside_disabled_cuda_autocast():
        enabled = _enabled_as_written()
        kind = None if enabled is False else "cuda"
        if enabled is None:
            notes.append(
                'Took the surrounding autocast("cuda") to be enabled: with no GPU, torch does not say. '
                "To plan without autocast, call `find_plan` outside it."
            )
    dtype = torch.get_autocast_dtype(kind or "cuda")
    dtype, enabled = (dtype, kind is not None) if dtype in HALVES else (torch.float16, False)
    rules = cuda_rules_on_cpu() if device.type == "cpu" else contextlib.nullcontext()
    with torch.autocast(device.type, dtype, enabled), rules:
        yield notes


def _inside_disabled_cuda_autocast() -> bool:
    """With no GPU, `autocast("cuda")` turns itself off. It still sets its precision, and counts as open."""
    if torch.cuda.is_available() or not _torch.autocast_depth():
        return False
    # The default precision leaves no trace but the context itself, which has `prev` once it was entered.
    contexts = (each for each in gc.get_objects() if issubclass(type(each), torch.autocast))
    return any(context.device == "cuda" and hasattr(context, "prev") for context in contexts)


def _enabled_as_written() -> bool | None:
    """The `enabled` of the innermost `with autocast(...)` that led here, which torch forgets. None if unknown."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
        if "autocast" not in source or frame.f_globals.get("__name__", "").startswith("layerwise."):
            continue
        with contextlib.suppress(SyntaxError):  # the file has changed since
            around = [
                item.context_expr
                for node in ast.walk(ast.parse(source))  # outermost first
                if isinstance(node, ast.With) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
                for item in node.items
            ]
            for call in reversed(around):
                if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("autocast"):
                    return _enabled(call, frame)
    return None


def _enabled(call: ast.Call, frame: FrameType) -> bool | None:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    position = 0 if ast.unparse(call.func).endswith("cuda.amp.autocast") else 2
    given = keywords.get("enabled") or next(iter(call.args[position:]), None)
    if given is None:
        return None if None in keywords or any(isinstance(a, ast.Starred) for a in call.args) else True
    if any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(given)):
        return None  # to evaluate it again could have effects
    with contextlib.suppress(Exception):
        return bool(eval(compile(ast.Expression(given), "<enabled>", "eval"), frame.f_globals, frame.f_locals))
    return None
