"""Runs a model's own code, on real or fake weights, and leaves nothing of it behind."""

import builtins
import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.graph import operators
from layerwise.graph.capture import rewrites, standing_in
from layerwise.graph.capture.caches import forget_cached_fakes
from layerwise.graph.capture.guards.observer import Unobserved
from layerwise.graph.capture.guards.watch import Watch


class Harmless(_torch.TorchDispatchMode):
    """Keeps a copy of all older memory that an operator writes to, and lets no collective out."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fake_mode = _torch.fake_mode()
        self._settled: dict[int, object] = {}  # the storages that the run made, or that have their copy
        self._undo = contextlib.ExitStack()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not isinstance(func, _torch.OpOverload) or func.namespace in ("prim", "profiler"):
            return func(*args, **(kwargs or {}))
        with Unobserved():
            return self.run(func, args, kwargs or {})

    def run(self, op: _torch.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if "c10d" in op.namespace:
            with self.fake_mode:
                return op(*args, **kwargs)
        arguments = operators.bind(op, args, kwargs)
        self._keep([arguments[name] for name in rewrites.written(op)], arguments.get("generator"))
        if op is torch.ops.aten.index.Tensor and isinstance(args[0], _torch.FakeTensor):
            args = args[0], [each for index in args[1] for each in positions(index)]
        result = op(*args, **kwargs)
        given = set(map(_torch.storage_key, filter(has_memory, operators.tensors_in([*args, *kwargs.values()]))))
        for tensor in filter(has_memory, operators.tensors_in(result)):
            if _torch.storage_key(tensor) not in given:
                self._settled[_torch.storage_key(tensor)] = _torch.weak_storage(tensor)
        return result

    def _keep(self, written: list[Any], generator: torch.Generator | None) -> None:
        if generator is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        for tensor in filter(has_memory, operators.tensors_in(written)):
            if _torch.storage_key(tensor) not in self._settled:
                self._settled[_torch.storage_key(tensor)] = _torch.weak_storage(tensor)
                self._undo.callback(tensor.untyped_storage().copy_, tensor.untyped_storage().clone())

    def stand_in(self, tensor: Tensor, device: torch.device, fake: bool = False, copy: bool = False) -> Tensor:
        """Another tensor for the run to hook, mark and take gradients of."""
        if fake or tensor.is_meta:
            dense = torch.empty_like(tensor, device="meta", requires_grad=False).stride()
            with self.fake_mode:
                twin = torch.empty_strided(tensor.shape, dense, dtype=tensor.dtype, device=device)
        else:
            twin = tensor.data.to(device, copy=copy or tensor.is_inference())
            if has_memory(twin) and twin.numel() and _torch.storage_key(twin) == _torch.storage_key(tensor):
                # The same memory under another storage, so that a use of some other alias of the tensor shows.
                storage = _torch.borrow_storage(twin.untyped_storage())
                twin = twin.new_empty(0).set_(storage, twin.storage_offset(), twin.shape, twin.stride())
        if not isinstance(tensor, nn.Parameter):  # a leaf could not be changed in place, as a result can
            return twin.requires_grad_().clone() if tensor.requires_grad else twin
        parameter = nn.Parameter(twin, tensor.requires_grad)
        vars(parameter).update({name: value for name, value in vars(tensor).items() if not name.startswith("_")})
        return parameter

    @contextlib.contextmanager
    def around(self, model: nn.Module, call: Any, device: torch.device, fake: bool) -> Iterator[Any]:
        """Gives a copy of `call` for the model to be called with. With `fake`, only what needs no weight is computed.

        Python's state is put back as after a capture. What would reach further, such as a write to a file, ends the
        run with a `CaptureError`.
        """
        watch, twins = Watch(model), dict[int, Tensor]()

        def argument(item: Any) -> Any:
            if not isinstance(item, Tensor):
                watch.reach.keep(item, "an argument")
            elif id(item) not in twins:
                twins[id(item)] = self.stand_in(item, device)
            return twins.get(id(item), item)

        with contextlib.ExitStack() as stack:
            stack.callback(forget_cached_fakes if fake else int)
            stack.callback(watch.finish)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stand_ins: dict[Tensor, Tensor] = {p: self.stand_in(p, device, fake) for p in model.parameters()}
            stand_ins |= {b: self.stand_in(b, device, copy=True) for b in model.buffers()}  # some writes are hidden
            copied = _torch.pytree.tree_map(argument, call)
            for context in (self._undo, same_settings(device), silence(), standing_in(model, stand_ins)):
                stack.enter_context(context)
            with watch.observing(), self:
                yield copied


def has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def positions(index: Tensor | None) -> Sequence[Tensor | None]:
    """A real mask tells how much of a fake tensor it picks."""
    is_mask = index is not None and index.dtype == torch.bool and index.ndim and has_memory(index)
    return index.nonzero(as_tuple=True) if index is not None and is_mask else [index]


@contextlib.contextmanager
def same_settings(device: torch.device) -> Iterator[None]:
    dtype, caches = torch.get_default_dtype(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_autocast_cache_enabled(caches)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    def nothing(*_: Any, **__: Any) -> None:
        pass

    with (
        _torch.patched(builtins, "print", nothing),
        _torch.patched(logging.Logger, "callHandlers", nothing),
        warnings.catch_warnings(action="ignore"),
        _torch.quiet_fake_errors(),
    ):
        yield
