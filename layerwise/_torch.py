"""Every private torch name that layerwise uses, so that a torch upgrade is checked in one place."""

import contextlib
import functools
import logging
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, cast

import torch
import torch.utils._device
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils import _pytree as pytree
from torch.utils._foreach_utils import _foreach_supported_types as _utility_foreach_types
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

__all__ = ["DTensorSpec", "FakeTensor", "FakeTensorMode", "OpOverload", "TensorMeta", "TorchDispatchMode", "pytree"]


def group_timeout(group: torch.distributed.ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(group._device_types[0])
    timeout: timedelta = getattr(getattr(backend, "options", None), "_timeout", torch.distributed.default_pg_timeout)
    return timeout


def abort_groups() -> None:
    """Ends every process group, and the collectives that are running in them."""
    torch.distributed.distributed_c10d._abort_process_group()


def after_rendezvous(change: Callable[[Any, int, int], Any]) -> None:
    """`init_process_group`, however it was imported, uses `change(store, rank, size)` for the store that it finds."""
    c10d: Any = torch.distributed.distributed_c10d
    stock = c10d.rendezvous

    def rendezvous(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, size in stock(*args, **kwargs):
            yield change(store, rank, size), rank, size

    c10d.rendezvous = rendezvous


def named_group(name: str, members: list[int], timeout: timedelta, backend: str | None) -> Any:
    """A group that only its members make. torch's own names for those depend on what other groups a rank is in."""
    with patched(torch.distributed.distributed_c10d, "_process_group_name", lambda *args, **kwargs: name):
        return torch.distributed.new_group(members, timeout, backend, use_local_synchronization=True)


def lazy_device_mesh(
    device_type: str, ranks: torch.Tensor, names: tuple[str, ...], group: Callable[[int], Any]
) -> DeviceMesh:
    """A mesh that calls `group(axis)` only when DTensor's own collectives need it."""
    mesh = DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False)

    class GroupNames:
        def __len__(self) -> int:
            return len(names)

        def __getitem__(self, axis: int) -> Any:
            made = group(axis)
            mesh._pg_registry[made.group_name] = made
            return made.group_name

        def copy(self) -> list[Any]:
            return [self[axis] for axis in range(len(self))]

        def __reduce__(self) -> tuple[Any, ...]:
            return list, (self.copy(),)

    mesh._dim_group_names = cast(Any, GroupNames())
    return mesh


def tensors_seen_by_ddp(output: object) -> list[torch.Tensor]:
    return list(torch.nn.parallel.distributed._find_tensors(output))


def inside_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def ignored_by_ddp(module: torch.nn.Module) -> list[str]:
    return list(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def allow_foreach(tensor_class: Any) -> None:
    """Optimizers and clipping pick their multi-tensor kernels by exact type."""
    _optimizer_foreach_types.append(tensor_class)
    _utility_foreach_types.append(tensor_class)


def ensure_subclass_dispatch(sample: torch.Tensor, run: Callable[[OpOverload, Any, Any], Any]) -> None:
    """torch 2.11 ignores a DTensor subclass's `__torch_dispatch__`. There, claim its operators in DTensor's table."""
    subclass = type(sample)
    if type(sample.detach()) is subclass:
        return
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers

    def handle(stock: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if type(value) is subclass or (isinstance(value, list | tuple) and subclass in map(type, value)):
                return run(op, args, kwargs)
        if stock is not None:
            return stock(op, args, kwargs)
        ours = handlers.pop(op)
        try:
            return op(*args, **kwargs)
        finally:
            handlers[op] = ours

    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace in ("aten", "c10d"):
            op = getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)
            if op is not None:
                handlers[op] = functools.partial(handle, handlers.get(op))


# Capture

DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)
FOLDER = f"{torch.__path__[0]}{os.sep}"
TensorBase = torch._C.TensorBase
GROUPED_MM = torch.ops.aten._grouped_mm.default
grouped_mm = torch._grouped_mm
schema = operator.attrgetter("_schema")
no_dispatch_modes = _disable_current_modes
DeviceContext = torch.utils._device.DeviceContext
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
below_autograd = torch._C._AutoDispatchBelowAutograd


def operator_of(function: Any) -> Any:
    """The operator behind what `torch.library.custom_op` returns; anything else as it is."""
    return getattr(function, "_opoverload", function)


def is_operator(function: object) -> bool:
    return isinstance(function, OpOverload | torch._ops.OpOverloadPacket)


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def forget_fake_shapes() -> None:
    """Fake tensors remember every operator's results by shape, without limit."""
    FakeTensorMode.cache_clear()


def overrides_operators(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass, other than a split or a fake tensor, that can change what operators do."""
    ours = type(tensor) in (torch.Tensor, torch.nn.Parameter) or isinstance(tensor, DTensor | FakeTensor)
    own = (vars(kind) for kind in type(tensor).__mro__ if kind not in torch.nn.Parameter.__mro__)
    return not ours and any("__torch_function__" in names or "__torch_dispatch__" in names for names in own)


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Inside a dispatch mode: operators dispatch again as the caller's did, composites and autocast included."""
    keys: Any = torch._C.DispatchKey
    exclude = torch._C._SetExcludeDispatchKeyGuard
    # The caller's own dispatch marks views as such, which may happen only once.
    with (
        torch.overrides.enable_reentrant_dispatch(),
        exclude(keys.AutogradFunctionality, False),
        exclude(keys.ADInplaceOrView, True),
    ):
        yield


@functools.cache
def autocasts_inside(op: OpOverload, device_type: str) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not has("AutocastCUDA" if device_type == "cuda" else "AutocastCPU")


def autocast_operators(key: str) -> set[OpOverload]:
    """Those with a rule of their own under "AutocastCPU" or "AutocastCUDA"."""
    return set(map(torch._library.utils.lookup_op, torch._C._dispatch_get_registrations_for_dispatch_key(key)))


def autocast_depth() -> int:
    """How many `autocast` contexts are open, enabled or not."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def without_cpu_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


scoped_library = torch.library._scoped_library
wrapper_tensor = torch.Tensor._make_wrapper_subclass


@functools.cache
def vmap_loops_over(op: Callable[..., Any]) -> bool:
    """Whether it is an operator of torch's without a batching rule, over which `vmap` loops with a warning."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition"
    return not any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def saved_tensor_hooks() -> Any:
    """The innermost `saved_tensors_hooks` pair, which `torch.utils.checkpoint` installs; else None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def batch_norm(input: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    """Training mode, with the best kernel for the device. Gives the output, the mean and 1/deviation."""
    *tensors, momentum, eps = arguments
    real = not isinstance(input, FakeTensor)  # the compiler knows that only the native operator changes its statistics
    if real and input.is_cuda and input.dtype == torch.float32 and all(tensor is not None for tensor in tensors):
        weight, bias, mean, variance = tensors
        cudnn = torch.backends.cudnn.enabled
        output, *statistics = torch._batch_norm_impl_index(
            input, weight, bias, mean, variance, True, momentum, eps, cudnn
        )[:3]
    else:
        output, *statistics = torch.ops.aten.native_batch_norm(input, *tensors, True, momentum, eps)
    return output, *(tensor.detach() for tensor in statistics)


def max_pool_with_places(input: torch.Tensor, *window: Any) -> Any:
    """Inductor's own max-pooling, which also gives each maximum's place in its window as int8."""
    from torch._inductor import inductor_prims  # slow to import

    return inductor_prims._low_memory_max_pool_with_offsets(input, *window)


def scripted_attributes(module: torch.jit.ScriptModule) -> list[str]:
    inner: Any = getattr(module, "_actual_script_module", module)._c  # a traced module wraps one
    found = torch._C._jit_debug_module_iterators(inner)["named_attributes"]  # type: ignore[attr-defined]
    return [name for name, _ in found if name not in module._modules]


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


@contextlib.contextmanager
def recurrent_weights_followed(model: torch.nn.Module) -> Iterator[None]:
    """Recurrent layers use the weights now in their tables, and do not move them into one buffer."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, torch.nn.RNNBase):
                weights = [getattr(module, name, None) for name in module._flat_weights_names]
                stack.callback(vars(module).update, _flat_weights=module._flat_weights)
                vars(module)["_flat_weights"] = weights
                for method in ("flatten_parameters", "_update_flat_weights"):
                    stack.enter_context(patched(module, method, lambda: None))
        yield


@contextlib.contextmanager
def intercept_functions(apply: Callable[..., Any], tracer: TorchDispatchMode) -> Iterator[None]:
    """Every `autograd.Function.apply` calls `apply(stock, function, *args)` instead. Within `stock()` none does.

    One that was bound to a name earlier cannot be replaced, but it still looks up `forward`, where a property of the
    metaclass comes before the class's own. Gradients are off by then, so the mode that the model last set is kept here.
    """
    patches, set_mode, mode = contextlib.ExitStack(), torch._C._set_grad_enabled, [torch.is_grad_enabled()]

    def note_mode(enabled: bool) -> None:
        if tracer in _get_current_dispatch_mode_stack():  # or else it is an operator's own business
            mode[0] = enabled
        set_mode(enabled)

    def forward(function: Any, *args: Any, **kwargs: Any) -> Any:
        takes_context = function.setup_context is torch.autograd.Function.setup_context
        set_mode(mode[0] and not torch.is_inference_mode_enabled())
        return apply(stock, function, *args[takes_context:], **kwargs)

    instead = classmethod(lambda function, *args, **kwargs: apply(stock, function, *args, **kwargs))
    own_forward = property(lambda function: functools.partial(forward, function))

    def install() -> None:
        patches.enter_context(patched(torch.autograd.Function, "apply", instead))
        patches.enter_context(patched(torch.autograd.function.FunctionMeta, "forward", own_forward))
        patches.enter_context(patched(torch._C, "_set_grad_enabled", note_mode))

    @contextlib.contextmanager
    def stock() -> Iterator[None]:
        patches.close()
        try:
            yield
        finally:
            install()

    with patches:
        install()
        yield


@contextlib.contextmanager
def with_autograd(mode: FakeTensorMode) -> Iterator[None]:
    """In the middle of a capture: nothing is traced, and autograd records again."""
    keys: Any = torch._C.DispatchKey
    with no_dispatch_modes(), mode, torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False):
        yield


@contextlib.contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """Fake tensors log the traceback of an error that they also raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    with patched(logger, "disabled", True):
        yield


def kernel_settings() -> tuple[object, ...]:
    """The switches by which CUDA's libraries choose their kernels, which compiled code and CUDA graphs would freeze."""
    precision = torch._C._get_fp32_precision_getter
    return precision("cuda", "matmul"), precision("cuda", "conv"), torch._C._get_deterministic_algorithms()


def cuda_sleep(cycles: int) -> None:
    """Keeps the current stream busy."""
    torch.cuda._sleep(cycles)


# Running programs

copy_all = torch._foreach_copy_
norms = torch._foreach_norm
add_to_all = torch._foreach_add_
no_function_modes = torch._C.DisableTorchFunction
PoolHandle = torch.cuda._POOL_HANDLE


def compile_graph(module: torch.fx.GraphModule, examples: list[torch.Tensor], settings: dict[str, Any]) -> Any:
    """Inductor on a graph of operators with fixed shapes. It needs no memory for the examples.

    The result takes its tensors in a list, which it empties so that each is freed after its last use.
    """
    from torch._dynamo.utils import GmWrapper
    from torch._inductor.compile_fx import compile_fx  # slow to import
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in examples]
    with torch._guards.tracing(torch._guards.TracingContext(mode)), small_reads_ignored():
        wrapped: Any = GmWrapper(module, list)  # compile_fx takes one, though its annotation does not say so
        return compile_fx(wrapped, fakes, config_patches=settings, ignore_shape_env=True)


def small_reads_ignored() -> contextlib.AbstractContextManager[None]:
    """Inductor stores a value that is used twice if it reads over four tensors, however small they are.

    BatchNorm's four vectors would so cost its backward a 32-bit copy of the gradient, and twice the traffic.
    """
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    def num_reads(box: Any) -> int:
        if isinstance(box.data, ir.Pointwise):
            with contextlib.suppress(KeyError, TypeError):  # a size that is unknown
                sizes = [int(V.graph.get_numel(name)) for name in box.data.get_read_names()]
                return sum(64 * size >= int(box.data.get_numel()) for size in sizes)
        return int(box.data.num_reads())

    return patched(ir.StorageBox, "num_reads", num_reads)


@contextlib.contextmanager
def intercept_triton(launch: Callable[[str, Callable[..., Any], tuple[Any, ...], list[bool]], Any]) -> Iterator[None]:
    """Inductor's kernels call `launch(name, run, arguments, written)` instead. `run` uses the current stream."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    original: Callable[..., Any] = CachingAutotuner.run

    def intercepted(kernel: Any, *arguments: Any, stream: int, **keywords: Any) -> Any:
        def run(*arguments: Any) -> None:
            original(kernel, *arguments, stream=torch.cuda.current_stream().cuda_stream, **keywords)

        names = [*kernel.triton_meta["signature"], *[""] * len(arguments)][: len(arguments)]
        written = [not name.startswith("in_ptr") or name in kernel.mutated_arg_names for name in names]
        return launch(kernel.inductor_meta.get("kernel_name", "triton"), run, arguments, written)

    with patched(CachingAutotuner, "run", intercepted):
        yield


def weak_storage(tensor: torch.Tensor) -> object:
    """While this lives, no other storage gets the tensor's `storage_key`."""
    return StorageWeakRef(tensor.untyped_storage())


def storage_users(storages: Iterable[torch.UntypedStorage]) -> list[int]:
    return [torch._C._storage_Use_Count(storage._cdata) for storage in storages]


def borrow_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same memory, without owning it."""
    return storage_at(storage.data_ptr(), storage.device, storage.nbytes())


def storage_at(address: int, device: torch.device, size_bytes: int) -> torch.UntypedStorage:
    return cast(torch.UntypedStorage, torch._C._construct_storage_from_data_pointer(address, device, size_bytes))


def free_matmul_workspaces() -> None:
    """cuBLAS keeps one for each stream. One made during a capture would pin the graph's memory for good."""
    torch._C._cuda_clearCublasWorkspaces()


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Each goes up when its tensor changes in place."""
    return [tensor._version for tensor in tensors]


def backward_id() -> int:
    """Tells one backward pass from another."""
    return torch._C._current_graph_task_id()


def backward_accumulates() -> bool:
    """False in `autograd.grad` and `backward(inputs=...)`, which may leave a parameter's `.grad` alone."""
    return bool(torch.autograd._is_checkpoint_valid())


def backward_retains() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def current_node() -> Any:
    """In a leaf's hook, the node that accumulates its gradient."""
    return torch._C._current_autograd_node()


def will_run(node: Any) -> bool:
    return node is not None and not is_returned(node) and torch._C._will_engine_execute_node(node)


def is_returned(node: Any) -> bool:
    """Whether `node` stands for a leaf whose gradient `autograd.grad` is to return. torch tells only by refusing."""
    if node is None:
        return False
    try:
        torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True
    return False


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def with_several_hooks(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that have anything but exactly one plain hook."""
    return [t for t in tensors if t._post_accumulate_grad_hooks or len(t._backward_hooks or ()) != 1]


def versions_kept(tensors: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Autograd does not learn of what is written to them meanwhile."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(t for t in tensors if not t.is_inference()))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    return torch._debug_has_internal_overlap(tensor) == 1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_sync_debug_mode(mode: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is a prototype
        torch.cuda.set_sync_debug_mode(mode)


def take_matmul_workspace() -> None:
    """For the current stream."""
    torch.cuda.current_blas_handle()


def allocator_settings() -> str:
    return os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or ""


@contextlib.contextmanager
def without_holes() -> Iterator[None]:
    """The allocator maps new memory page by page, so that short of memory it can give back every page that is free."""
    before = allocator_settings()
    ours = "backend" not in before and "expandable_segments:True" not in before.replace(" ", "")
    if ours:
        torch._C._accelerator_setAllocatorSettings(f"{before},expandable_segments:True".lstrip(","))
    try:
        yield
    finally:
        if ours:
            torch._C._accelerator_setAllocatorSettings(f"{before},expandable_segments:False".lstrip(","))
