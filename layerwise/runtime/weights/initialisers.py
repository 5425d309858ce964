"""Runs a model's initialiser methods again, with only a few of its tensors real."""

import inspect
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerwise import _torch

METHODS = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights")
Address = tuple[str, str]  # a submodule's path, and a name in its tables


class Initialiser(NamedTuple):
    path: str  # of the module whose method it is
    name: str
    target: str  # the path of the module that it is for
    run: Callable[..., object]


def lineage(path: str) -> list[str]:
    """A module's path and its ancestors', up to the model's."""
    steps = path.split(".") if path else []
    return [".".join(steps[:depth]) for depth in range(len(steps), -1, -1)]


def tensors_of(part: nn.Module) -> dict[str, Tensor]:
    return {name: t for table in _torch.tensor_tables(part) for name, t in table.items() if t is not None}


def places_of(module: nn.Module) -> dict[Address, Tensor]:
    return {(path, name): t for path, part in module.named_modules() for name, t in tensors_of(part).items()}


def initialisers(module: nn.Module, path: str, sharers: Sequence[str] = ()) -> Iterator[Initialiser]:
    """Those that reach the module at `path`, in the order of construction: each resets itself, then what it holds.

    `sharers` are modules that were given one of its tensors before `_init_weights` walked the model.
    """
    parts = {own: module.get_submodule(own) for own in lineage(path)}
    for own, part in parts.items():
        names = [next((name for name in METHODS[:2] if method(part, name)), METHODS[0])]
        names += ["init_weights"] * (not is_hugging_face(part))  # theirs only walks `_init_weights`
        yield from (Initialiser(own, name, own, run) for name in names if (run := method(part, name)))
    targets = [*(p for p, _ in module.named_modules() if p == path or p in sharers)] if sharers else [path]
    for target in (*targets, *lineage(path)[1:]):
        part = module.get_submodule(target)
        above = next((p for p in lineage(target) if method(module.get_submodule(p), "_init_weights", part)), None)
        model: Any = parts.get(above) if above is not None else None
        if above is not None and model is not None and walks_itself(model):
            yield Initialiser(above, "_init_weights", target, partial(model._init_weights, part))


def is_hugging_face(part: nn.Module) -> bool:
    return hasattr(part, "base_model_prefix")


def walks_itself(model: nn.Module) -> bool:
    """Whether its `_init_weights` is to be applied to each submodule. Otherwise its `init_weights` sees to that."""
    return is_hugging_face(model) or not method(model, "init_weights")


def method(part: nn.Module, name: str, *arguments: object) -> Callable[..., object] | None:
    """The method called `name`, if there is one that takes these arguments."""
    found: Any = getattr(part, name, None)
    try:
        inspect.signature(found).bind(*arguments)
    except TypeError:
        return None
    return found  # type: ignore[no-any-return]


def among_copies(module: nn.Module, path: str) -> str | None:
    """torch's encoder and decoder copy one layer. For a module in a copy, a name that its twins in the others share."""
    for layer, layers, stack in zip(*(lineage(path)[start:] for start in range(3)), strict=False):
        is_stack = isinstance(module.get_submodule(stack), nn.TransformerEncoder | nn.TransformerDecoder)
        if is_stack and layers.rpartition(".")[2] == "layers":
            return f"{layers}{path.removeprefix(layer)}"
    return None


def put(module: nn.Module, places: Sequence[Address], like: Tensor, device: torch.device | str) -> Tensor:
    blank = torch.empty_like(like, device=device)
    if blank.is_floating_point() and not blank.is_meta:
        blank.fill_(torch.nan)  # what is left of it afterwards was not initialised
    blank = nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank
    for path, name in places:
        parameters, buffers = _torch.tensor_tables(module.get_submodule(path))
        (parameters if name in parameters else buffers)[name] = blank
    return blank


@contextmanager
def hollowed(module: nn.Module) -> Iterator[None]:
    """Puts meta tensors in every place, so that an initialiser cannot touch real ones."""
    saved = [(table, dict(table)) for part in module.modules() for table in _torch.tensor_tables(part)]
    try:
        for place, tensor in places_of(module).items():
            put(module, [place], tensor, "meta")
        yield
    finally:
        for table, entries in saved:
            table.clear()
            table.update(entries)


def replay(
    module: nn.Module,
    wanted: Mapping[Address, Tensor],
    shared: Mapping[Address, list[Address]],
    unused: Collection[str],
    device: torch.device,
    seed: int,
) -> dict[Address, Tensor]:
    """Values for those of one submodule's `wanted` tensors that its initialisers and its ancestors' set in full.

    An ancestor may set a descendant's weights, as GPT-2 does to scale its projections. What it does to the tensors
    that are still on the meta device is skipped. `module` must be hollowed.
    """
    path, places = next(iter(wanted))[0], {place: [place, *shared.get(place, ())] for place in wanted}
    blanks = {place: put(module, places[place], t, device).untyped_storage() for place, t in wanted.items()}
    sharers = [other for place in wanted for other, _ in shared.get(place, ())]
    with torch.device(device), _SkipMeta() as mode:
        for each in initialisers(module, path, sharers):
            if each.name == "init_weights" and each.path in unused:
                continue
            copied = among_copies(module, each.path)
            key = f"{copied} {each.name} {each.target.removeprefix(each.path)} {path.removeprefix(each.path)}"
            with nullcontext() if copied is None else seeded(zlib.crc32(key.encode(), seed), device):
                each.run()
    values = {}
    for place, tensor in wanted.items():
        value = tensors_of(module.get_submodule(path))[place[1]].detach()
        address = value.untyped_storage().data_ptr()
        untouched = address == blanks[place].data_ptr() and address not in mode.written and value.numel() > 0
        if not (value.is_meta or value.shape != tensor.shape or untouched or value.isnan().any()):
            values[place] = value
        put(module, places[place], tensor, "meta")
    return values


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draws from `seed`, and leaves the generators as they were."""
    gpus = [torch.cuda.current_device() if device.index is None else device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        yield


class _SkipMeta(_torch.TorchDispatchMode):
    """Drops writes to meta tensors, which are slow and useless, and notes which real storages were written."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("out", args[0] if args else None)
        if _torch.schema(func).is_mutable and isinstance(target, Tensor) and torch.Tag.inplace_view not in func.tags:
            if target.is_meta:
                return target
            self.written.add(target.untyped_storage().data_ptr())
        return func(*args, **kwargs)
