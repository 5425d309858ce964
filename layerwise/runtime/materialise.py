"""Fills a module on the meta device, so that each rank only ever keeps its own shards."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerwise._torch import TorchDispatchMode, tensor_tables
from layerwise.errors import LayerwiseError
from layerwise.files import user_path
from layerwise.runtime.ranks import Ranks
from layerwise.runtime.shards import Sharding, dense_strides, from_rank_0
from layerwise.runtime.weight_files import Weight, open_weights

Filled = dict[int, tuple[Tensor, Tensor]]  # by id: a tensor of the module, and this rank's shard of its value


def materialise(
    module: nn.Module, ranks: Ranks, shardings: Mapping[int, Sharding], weights: str | os.PathLike[str] | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that `weights` holds or that is on the meta device, with this rank's shard of its value.

    `shardings` is by the parameters' ids. The module is left as it was. Collective.
    """

    def sharding_of(tensor: Tensor) -> Sharding:
        return shardings.get(id(tensor)) or Sharding(ranks, tensor.shape, (None,) * len(ranks.mesh.sizes))

    filled: Filled = {}
    ranks.world.same("`weights`", None if weights is None else os.fspath(weights))
    if weights is not None:
        found = open_weights(user_path(weights), ranks.world)
        filled = ranks.world.together("reading the weights", lambda: _read(module, found, weights, sharding_of))
    if any(t.is_meta and id(t) not in filled for t in (*module.parameters(), *module.buffers())):
        _initialise(module, ranks, sharding_of, filled)
    while filled:
        yield filled.popitem()[1]


def _own_copy(shard: Tensor, like: Tensor, device: torch.device) -> Tensor:
    strides = dense_strides(shard.shape, like.stride())
    return torch.empty_strided(shard.shape, strides, dtype=like.dtype, device=device).copy_(shard)


def _read(
    module: nn.Module, found: Mapping[str, Weight], source: object, sharding_of: Callable[[Tensor], Sharding]
) -> Filled:
    prefix = f"{getattr(module, 'base_model_prefix', '')}."  # Hugging Face files may be with or without the head
    names: dict[int, tuple[Tensor, list[str]]] = {}
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if id(tensor) in own:
            names.setdefault(id(tensor), (tensor, []))[1].extend((name, name.removeprefix(prefix), prefix + name))
    chosen = []
    for tensor, candidates in names.values():
        weight = next((found[name] for name in candidates if name in found), None)
        if weight is None:
            raise LayerwiseError(f"{source} has no {candidates[0]}. Pass the weights of this very model.")
        if weight.shape != tensor.shape:
            raise LayerwiseError(
                f"{candidates[0]} has shape {weight.shape} in {source}, but {tuple(tensor.shape)} in the model. "
                "Pass the weights of this very model."
            )
        chosen.append((tensor, weight, sharding_of(tensor)))
    return {id(t): (t, _own_copy(weight.read(cut), t, cut.ranks.device)) for t, weight, cut in chosen}


def _initialise(module: nn.Module, ranks: Ranks, sharding_of: Callable[[Tensor], Sharding], filled: Filled) -> None:
    """Makes one submodule's tensors real at a time, and runs its initialisers and then its ancestors'.

    An ancestor may set a descendant's weights, as GPT-2 does to scale its projections. What it does to the tensors
    that are still on the meta device is skipped.
    """
    parts = dict(module.named_modules())
    with _hollowed(module) as originals:
        for path, part in parts.items():
            wanted = {name: t for name, t in originals[id(part)].items() if t.is_meta and id(t) not in filled}
            if not wanted:
                continue
            steps = path.split(".") if path else []
            lineage = [module.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1)]
            values = ranks.world.together(
                "initialising", partial(_run_initialisers, path, lineage, wanted, ranks.device)
            )
            for name, tensor in wanted.items():
                shard = sharding_of(tensor).take(from_rank_0(values.pop(name), ranks))
                filled.setdefault(id(tensor), (tensor, _own_copy(shard, tensor, ranks.device)))


def _put(part: nn.Module, name: str, like: Tensor, device: torch.device | str) -> Tensor:
    blank = torch.empty_like(like, device=device)
    if blank.is_floating_point() and not blank.is_meta:
        blank.fill_(torch.nan)  # what is left of it afterwards was not initialised
    if name in part._parameters:
        blank = part._parameters[name] = nn.Parameter(blank, like.requires_grad)
    else:
        part._buffers[name] = blank
    return blank


@contextmanager
def _hollowed(module: nn.Module) -> Iterator[dict[int, dict[str, Tensor]]]:
    """Puts meta tensors in every place, so that an initialiser cannot touch real ones. Gives each part's originals."""
    saved = [(table, dict(table)) for part in module.modules() for table in tensor_tables(part)]
    originals = {
        id(part): {name: t for table in tensor_tables(part) for name, t in table.items() if t is not None}
        for part in module.modules()
    }
    try:
        for part in module.modules():
            for name, tensor in originals[id(part)].items():
                _put(part, name, tensor, "meta")
        yield originals
    finally:
        for table, entries in saved:
            table.clear()
            table.update(entries)


def _run_initialisers(
    path: str, lineage: list[nn.Module], wanted: Mapping[str, Tensor], device: torch.device
) -> dict[str, Tensor]:
    part = lineage[0]
    blanks = {name: _put(part, name, tensor, device).untyped_storage() for name, tensor in wanted.items()}
    with torch.device(device), _SkipMeta() as mode:
        for initialiser in _initialisers(lineage):
            initialiser()
    values = {}
    for name, tensor in wanted.items():
        value = values[name] = getattr(part, name).detach()
        address = value.untyped_storage().data_ptr()
        untouched = address == blanks[name].data_ptr() and address not in mode.written and value.numel() > 0
        if value.is_meta or value.shape != tensor.shape or untouched or value.isnan().any():
            raise LayerwiseError(
                f"{f'{path}.' if path else ''}{name} is on the meta device, and nothing initialises all of it. Set it "
                f"in a `reset_parameters` method of {type(part).__name__}, or build it on the CPU, or pass `weights=` "
                "if the state dict holds it."
            )
        _put(part, name, tensor, "meta")
    return values


def _initialisers(lineage: list[nn.Module]) -> Iterator[Callable[[], object]]:
    """In the order of construction: each module resets itself, then sets up what it holds."""
    for part in lineage:
        yield from filter(None, [_method(part, "reset_parameters") or _method(part, "_reset_parameters")])
        if not hasattr(part, "base_model_prefix"):  # Hugging Face's `init_weights` only walks `_init_weights`
            yield from filter(None, [_method(part, "init_weights")])
    for depth, part in enumerate(lineage):
        model: Any = next((above for above in lineage[depth:] if _method(above, "_init_weights", part)), None)
        if model is not None and (hasattr(model, "base_model_prefix") or not _method(model, "init_weights")):
            yield partial(model._init_weights, part)


def _method(part: nn.Module, name: str, *arguments: object) -> Callable[..., object] | None:
    """The method called `name`, if there is one that takes these arguments."""
    method: Any = getattr(part, name, None)
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return None
    return method  # type: ignore[no-any-return]


class _SkipMeta(TorchDispatchMode):
    """Drops writes to meta tensors, which are slow and useless, and notes which real storages were written."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("out", args[0] if args else None)
        if func._schema.is_mutable and isinstance(target, Tensor) and torch.Tag.inplace_view not in func.tags:
            if target.is_meta:
                return target
            self.written.add(target.untyped_storage().data_ptr())
        return func(*args, **kwargs)
