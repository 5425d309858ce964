"""Captures a call of an `autograd.Function` as one layer without a rule, if it is a pure function of its arguments.

Such a layer may run on another rank, run twice, or be traced and compiled. So its code is read for any state that it
could see or change, and its forward and backward are tried on fake tensors.
"""

import dis
import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph.capture import rewrites
from layerwise.graph.capture.guards.bytecode import reads
from layerwise.graph.capture.guards.observer import StandIn
from layerwise.graph.capture.guards.origins import is_users
from layerwise.graph.ir import operator_name
from layerwise.graph.operators import bind, tensors_in
from layerwise.graph.trees import PLAIN

PURE_PACKAGES = ("torch", "math", "operator", "typing")
IMPURE_NAMES = {"globals", "setattr", "open", "distributed", "data_ptr", "manual_seed"}
Guard = Callable[[dict[str, Any], str], object]  # takes a global, with its table


def refuse(function: type, fault: str) -> NoReturn:
    raise CaptureError(f"it calls {function.__name__}, an autograd.Function that {fault}")


def is_plain(item: Any) -> bool:
    return all(map(is_plain, item)) if isinstance(item, tuple) else isinstance(item, PLAIN)


def changes_state(code: CodeType) -> bool:
    """Whether it assigns to anything but its own variables and their attributes."""
    before = ""
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name in ("STORE_GLOBAL", "IMPORT_NAME") or (
            name == "STORE_DEREF" and instruction.argval in code.co_freevars
        ):
            return True
        if name == "STORE_ATTR" and "LOAD_FAST" not in before:
            return True
        before = before if name == "EXTENDED_ARG" else name
    return any(changes_state(inner) for inner in code.co_consts if isinstance(inner, CodeType))


def inspect_code(function: type, item: Any, path: str, followed: set[object], guard: Guard) -> None:
    """Refuses unless `item`, which `function` reaches by `path`, is torch's or code that reaches only such things."""
    item = getattr(item, "__func__", item)
    home = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None) or ""
    if isinstance(item, type) and issubclass(item, torch.autograd.Function):
        for name in ("forward", "setup_context", "backward"):
            inspect_code(function, getattr(item, name), f"{path}.{name}", followed, guard)
    elif isinstance(item, FunctionType) and not item.__code__.co_filename.startswith(_torch.FOLDER):
        if item not in followed:
            followed.add(item)
            inspect_body(function, item, followed, guard)
    elif isinstance(item, FunctionType) and "__wrapped__" in vars(item):  # `custom_fwd` and the like
        inspect_code(function, vars(item)["__wrapped__"], path, followed, guard)
    elif home.split(".")[0] not in PURE_PACKAGES or "distributed" in home or isinstance(item, Tensor | torch.nn.Module):
        refuse(function, f"uses '{path}', which is not one of its arguments")


def inspect_body(function: type, body: FunctionType, followed: set[object], guard: Guard) -> None:
    paths, names = reads(body.__code__)
    defaults = (*(body.__defaults__ or ()), *(body.__kwdefaults__ or {}).values())
    if changes_state(body.__code__) or names & IMPURE_NAMES or not is_plain(defaults):
        refuse(function, f"may have effects beyond its results, in {body.__qualname__}")
    cells = zip(body.__code__.co_freevars, body.__closure__ or (), strict=True)
    free = {name: cell.cell_contents for name, cell in cells}
    scope = {**body.__globals__, **free}
    for first, *rest in (path for path in paths if path[0] in scope):  # the others are builtins
        item, path = scope[first], first
        if isinstance(item, StandIn):
            continue
        for name in rest:
            if not isinstance(item, ModuleType | type) or name == "apply":
                break
            if isinstance(item, ModuleType) and item.__name__ in PURE_PACKAGES and is_plain(getattr(item, name, ())):
                break  # `math.pi`, `torch.float32`
            item, path = getattr(item, name, None), f"{path}.{name}"
        if is_plain(item) and path == first and first not in free and not is_users(body.__code__.co_filename):
            guard(body.__globals__, first)  # an installed package's constant, by all signs
        else:
            inspect_code(function, item, path, followed, guard)


class Auditor(_torch.TorchDispatchMode):
    def __init__(self, function: type, given: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.function, self.given = function, list(given)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.namespace not in ("prim", "profiler") and func is not torch.ops.aten.lift_fresh.default:
            rewrites.refuse_unsupported(func)
            arguments = bind(func, args, kwargs or {})
            if not all(isinstance(tensor, _torch.FakeTensor) for tensor in tensors_in(list(arguments.values()))):
                refuse(self.function, "uses a tensor that is not one of its arguments")
            if rewrites.is_random(func, arguments):
                refuse(self.function, "draws random numbers")
            if shares_memory(tensors_in([arguments[name] for name in rewrites.written(func)]), self.given):
                refuse(self.function, f"changes a tensor that it was given, with {operator_name(func)}")
        return func(*args, **(kwargs or {}))


def shares_memory(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    return not set(map(_torch.storage_key, these)).isdisjoint(map(_torch.storage_key, those))


def audit(
    function: Any, values: Sequence[Any], tracked: Callable[[Tensor], bool], guard: Guard
) -> tuple[Any, rewrites.OpCall]:
    """What the call returns, and the same as a layer's call. The tensors are fake, and nothing is being traced."""
    if odd := [value for value in values if not isinstance(value, Tensor) and not is_plain(value)]:
        refuse(function, f"takes a {type(odd[0]).__name__}")
    inspect_code(function, function, function.__name__, set(), guard)
    given = [v.detach().requires_grad_(tracked(v)) if isinstance(v, Tensor) else v for v in values]
    operands, auditor = tensors_in(given), Auditor(function, tensors_in(given))
    try:
        with auditor:
            returned = function.apply(*given)
        results = tensors_in(returned)
        auditor.given += results
        stopped = without_gradient(given, results, auditor)
    except CaptureError:
        raise
    except Exception as error:
        refuse(function, f"cannot run without real values ({type(error).__name__})")
    kept = [getattr(result.grad_fn, "__dict__", {}) for result in results]
    others = [*operands[1:], *(t for t in _torch.pytree.tree_leaves(kept) if isinstance(t, Tensor))]
    own = [result for result in results if not shares_memory([result], operands[:1])]
    if not results or shares_memory(own, others) or any(shares_memory([t], own[:i]) for i, t in enumerate(own)):
        refuse(function, "returns no tensor, or one that shares memory with another")
    returned = _torch.pytree.tree_map_only(Tensor, Tensor.detach, returned)
    arguments = {"origin": f"{function.__module__}.{function.__qualname__}", "values": list(values), "stopped": stopped}
    return returned, rewrites.OpCall(as_operator(function), arguments, tensors_in(returned))


def without_gradient(given: Sequence[Any], results: Sequence[Tensor], auditor: Auditor) -> list[int]:
    """The arguments that want a gradient and are given None. So are the parameters behind them, and not zeros."""
    wanting = {index: v for index, v in enumerate(given) if isinstance(v, Tensor) and v.requires_grad}
    if not (outputs := [result for result in results if result.requires_grad]):
        return []
    seeds = [torch.empty_like(output) for output in outputs]
    auditor.given += seeds
    with auditor, torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(outputs, list(wanting.values()), seeds, allow_unused=True)
    return [index for index, gradient in zip(wanting, gradients, strict=True) if gradient is None]


@functools.lru_cache(256)
def as_operator(function: Any) -> Callable[..., Any]:
    def operator(origin: str, values: Sequence[Any], stopped: Sequence[int]) -> Any:
        """`origin` tells the layers of two classes with one name apart."""
        return function.apply(*(value.detach() if i in stopped else value for i, value in enumerate(values)))

    operator.__name__ = f"<{function.__name__}>"  # never the name of one of torch's
    vars(operator)["autograd_function"] = function
    return operator
