"""`save` and `load`: models, optimizers and the user's own state, under any plan and number of ranks."""

import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from layerwise._torch import EXTRA_STATE, STATE_VERSIONS, pytree
from layerwise.errors import LayerwiseError
from layerwise.files import File, user_path
from layerwise.runtime.checkpoint import writer
from layerwise.runtime.checkpoint.archive import Archive, HeldShard, pack, write
from layerwise.runtime.checkpoint.folder import MANIFEST, live_data
from layerwise.runtime.optimizers import follows_parameter, state_of
from layerwise.runtime.ranks.agreement import World
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.tensor import SplitTensor, local, whole, wrap_shard
from layerwise.runtime.split.whole import agree_on_weights, unwrap

T = TypeVar("T")
Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None

MODEL = "model."  # the prefix of the first model's keys
_KERNEL_CHOICES = ("foreach", "fused", "capturable")  # they belong to the machine, not to the run
_LOAD_ATTEMPTS = 3


def has_checkpoint(folder: File) -> bool:
    """Whether a `save` to `folder` has ever finished."""
    writer.finish()
    return (user_path(folder) / MANIFEST).exists()


def save(
    folder: File,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: object = None,
    frozen: bool = True,
    background: bool = False,
) -> Future[None] | None:
    """Writes a checkpoint, replacing the one in `folder` only once it is whole. Every rank must call it.

    `model` and `optimizer` may each be a list or a dict of several. What is not cut, such as a buffer, is rank 0's.
    `extra` is rank 0's own state: tensors, numbers and strings, in lists and dicts. Without `frozen`, parameters that
    require no gradient are left out. In the `background`, it returns once the state has been copied to the host.
    """
    world, models, optimizers = _enter("save", folder, model, optimizer)
    objects: dict[str, Any] = {"extra": extra, "names": {"model": list(models), "optimizer": list(optimizers)}}
    parts: dict[str, HeldShard] = {}
    aliases: dict[str, str] = {}
    first_keys: dict[int, str] = {}
    states = [module.state_dict(keep_vars=True) for module in models.values()]  # all alive, so no id is used twice
    for place, state in enumerate(states):
        label = _label("model", place)
        objects |= {label: {}, _label("versions", place): vars(state).get(STATE_VERSIONS)}
        for name, value in state.items():
            if not frozen and isinstance(value, nn.Parameter) and not value.requires_grad:
                objects.setdefault(_label("frozen", place), []).append(name)
            elif not _is_stored(name, value):
                objects[label][name] = value
            elif first_keys.setdefault(id(value), key := f"{label}.{name}") == key:
                parts[key] = _part(value)
            else:
                aliases[key] = first_keys[id(value)]
    names = _parameter_names(dict(enumerate(models.values())))
    for place, each in enumerate(optimizers.values()):
        label = _label("optimizer", place)
        objects[label] = _optimizer_objects(label, names, each, parts)
    world.same("the state to save", sorted(parts))
    packed = world.together("save", lambda: pack(objects) if world.rank == 0 else b"")
    if not background:
        write(user_path(folder), world, parts, aliases, packed)
        return None
    path, copies = user_path(folder).absolute(), world.together("save", lambda: writer.snapshot(parts, world))
    return writer.start(world, lambda writers: write(path, writers, copies, aliases, packed))


def _enter(
    call: str, folder: File, model: Models, optimizer: Optimizers
) -> tuple[World, dict[str, nn.Module], dict[str, Optimizer]]:
    """The ranks, once they agree on the call, and the user's own modules and the optimizers by name."""
    models, optimizers = _by_name(model), _by_name(optimizer)
    for given, method, what in ((models, "modules", "model"), (optimizers, "param_groups", "optimizer")):
        for each in given.values():
            if not hasattr(each, method):
                raise LayerwiseError(
                    f"`{call}` got a {type(each).__name__} as its {what}. Put other state, such as a scheduler's, in "
                    "`extra`."
                )
    # An average, such as `AveragedModel`, holds a parallel model inside it.
    jobs = [unwrap(part, call)[1] for each in models.values() for part in each.modules() if _is_parallel(part)]
    if not jobs:
        raise LayerwiseError(f"`{call}` takes the model that `parallelize` returned, alone or among others.")
    world = jobs[0].world
    writer.finish()
    world.agree(call)
    for ranks in jobs:
        agree_on_weights(ranks, call)
    kinds = [[name, type(each).__name__] for name, each in optimizers.items()]
    world.same(f"{call}'s arguments", {"folder": os.fspath(folder), "models": list(models), "optimizers": kinds})
    modules = {name: unwrap(each, call)[0] if _is_parallel(each) else each for name, each in models.items()}
    return world, modules, optimizers


def _is_parallel(model: nn.Module) -> bool:
    return isinstance(getattr(model, "ranks", None), Ranks)


def _by_name(given: Any) -> dict[str, Any]:
    """Those of a list are named by their places."""
    if isinstance(given, Mapping):
        return {str(name): each for name, each in given.items()}
    several = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return {str(place): each for place, each in enumerate(several)}


def _label(kind: str, place: int) -> str:
    """In a checkpoint, the key of the model or optimizer that `save` got in this place."""
    return f"{kind}[{place}]" if place else kind


def _is_stored(name: str, value: object) -> bool:
    """Whether an entry of a state dict has a fixed shape. What `get_extra_state` returns need not."""
    return isinstance(value, Tensor) and name.rpartition(".")[2] != EXTRA_STATE


def _part(tensor: Tensor) -> HeldShard:
    if type(tensor) is SplitTensor and not tensor.view_of:
        return local(tensor), tensor.sharding
    if isinstance(tensor, DTensor) and type(tensor) is not SplitTensor:
        raise LayerwiseError("A checkpoint cannot hold a model that another library has cut. Save that one apart.")
    return whole(tensor).detach(), None


def _parameter_names(modules: Mapping[int, nn.Module]) -> dict[int, str]:
    """By id. `modules` is by place, and a parameter that several share is the first one's."""
    names: dict[int, str] = {}
    for place in sorted(modules):
        for name, parameter in modules[place].named_parameters(_label("model", place) if place else ""):
            names.setdefault(id(parameter), name)
    return names


def _groups(names: Mapping[int, str], optimizer: Optimizer) -> list[dict[str, Tensor]]:
    """Each group's parameters by name. One from outside the models, such as a loss's, is named by its place."""
    groups = []
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            _ = parameter.grad  # one that `parallelize` replaced refuses here
        groups.append({names.get(id(p), f"(group {number}, {at})"): p for at, p in enumerate(group["params"])})
    return groups


def _optimizer_objects(
    label: str, names: Mapping[int, str], optimizer: Optimizer, parts: dict[str, HeldShard]
) -> dict[str, Any]:
    """Adds the state that is shaped like its parameter to `parts`, and returns the rest."""
    groups, state = _groups(names, optimizer), {}
    for name, parameter in (item for group in groups for item in group.items()):
        entries = state_of(optimizer).get(parameter, {})
        stored = [key for key, value in entries.items() if follows_parameter(key, value, parameter)]
        parts.update({f"{label}.{name}.{key}": _part(entries[key]) for key in stored})
        others = {key: value for key, value in entries.items() if key not in stored}
        state[name] = (stored, pytree.tree_map_only(SplitTensor, whole, others))
    settings = [saved | {"params": list(group)} for saved, group in zip(optimizer.param_groups, groups, strict=True)]
    return {"kind": type(optimizer).__name__, "groups": settings, "state": state}


def load(folder: File, model: Models, optimizer: Optimizers = None) -> Any:
    """Restores what `save` wrote and returns its `extra`. Every rank must call it. A refusal changes nothing.

    Pass all the models that were saved, or a dict of some by name. The same holds for optimizers.
    """
    world, models, optimizers = _enter("load", folder, model, optimizer)
    path = user_path(folder)

    def stage(archive: Archive) -> tuple[list[tuple[nn.Module | Optimizer, dict[str, Any]]], Any]:
        """Reads this rank's shards into host memory, so that nothing changes until every rank has its own."""
        parts: dict[str, HeldShard] = {}
        modules = _placed(archive, "model", models, isinstance(model, Mapping))
        states: list[tuple[nn.Module | Optimizer, dict[str, Any]]] = [
            (module, _staged_model(archive, place, module, parts)) for place, module in modules.items()
        ]
        names = _parameter_names(modules)
        for place, each in _placed(archive, "optimizer", optimizers, isinstance(optimizer, Mapping)).items():
            states.append((each, _staged_optimizer(archive, _label("optimizer", place), names, each, parts)))
        archive.read(parts)
        return states, archive.objects["extra"]

    with torch.inference_mode(False):
        for attempt in range(1, _LOAD_ATTEMPTS + 1):
            before = world.share(lambda: live_data(path))
            try:
                states, extra = world.together("load", partial(stage, Archive(path, world)))
                break
            except LayerwiseError as error:
                if world.fault or world.share(lambda: live_data(path)) == before:
                    raise
                if attempt == _LOAD_ATTEMPTS:
                    raise LayerwiseError(
                        f"Another job replaces the checkpoint {folder} faster than it can be read. Nothing was loaded."
                    ) from error
        for target, state in states:
            target.load_state_dict(state)
    return extra


def _placed(archive: Archive, kind: str, given: Mapping[str, T], by_name: bool) -> dict[int, T]:
    """The `given` models or optimizers, by their places in the checkpoint."""
    objects = archive.objects
    saved: list[str] = objects["names"][kind] if "names" in objects else ["0"] * (kind in objects)
    if given and not saved:
        raise LayerwiseError(f"The checkpoint {archive.folder} holds no {kind}. Load it without one.")
    if by_name and given.keys() <= set(saved):
        return {saved.index(name): each for name, each in given.items()}
    if not by_name and len(given) in (0, len(saved)):
        return dict(enumerate(given.values()))
    raise LayerwiseError(
        f"The checkpoint {archive.folder} holds the {kind}s {saved}, but `load` got {list(given)}. Nothing was loaded. "
        "Pass all of them in that order, or a dict of those that you want."
    )


def _stage(like: Tensor, key: str, archive: Archive, parts: dict[str, HeldShard]) -> Tensor:
    if (shape := archive.shapes[key]) != like.shape:
        raise _misfit(archive, f"{key} has shape {tuple(shape)} there and {tuple(like.shape)} here")
    staged = wrap_shard(like, torch.empty_like(local(like), dtype=archive.dtype(key), device="cpu"))
    parts[key] = _part(staged)
    return staged


def _staged_model(archive: Archive, place: int, module: nn.Module, parts: dict[str, HeldShard]) -> dict[str, Any]:
    current, label = module.state_dict(keep_vars=True), _label("model", place)
    saved = {key.removeprefix(f"{label}.") for key in archive.shapes if key.startswith(f"{label}.")}
    left_out = archive.objects.get(_label("frozen", place), [])
    _require_equal(archive, f"the {label}", saved.union(archive.objects[label], left_out), set(current))
    weights: OrderedDict[str, Any] = OrderedDict(archive.objects[label] | {name: current[name] for name in left_out})
    staged: dict[int, Tensor] = {}
    for name, value in current.items():
        if name not in weights:
            if id(value) not in staged:
                staged[id(value)] = _stage(value, f"{label}.{name}", archive, parts)
            weights[name] = staged[id(value)]
    vars(weights)[STATE_VERSIONS] = archive.objects[_label("versions", place)]
    return weights


def _staged_optimizer(
    archive: Archive, label: str, names: Mapping[int, str], optimizer: Optimizer, parts: dict[str, HeldShard]
) -> dict[str, Any]:
    saved, groups = archive.objects[label], _groups(names, optimizer)
    if saved["kind"] != type(optimizer).__name__:
        raise _misfit(archive, f"the {label} is {saved['kind']} there and {type(optimizer).__name__} here")
    if len(saved["groups"]) != len(groups):
        raise _misfit(archive, f"the {label} has {len(saved['groups'])} groups there and {len(groups)} here")
    state, settings = {}, []
    for number, (theirs, ours, group) in enumerate(zip(saved["groups"], optimizer.param_groups, groups, strict=True)):
        _require_equal(archive, f"the {label}'s group {number}", set(theirs["params"]), set(group))
        kept = {key: ours[key] for key in (*_KERNEL_CHOICES, "param_names") if key in ours}
        settings.append(theirs | kept | {"params": list(group)})
        for name, parameter in group.items():
            stored, others = saved["state"][name]
            if stored or others:
                state[name] = others | {k: _stage(parameter, f"{label}.{name}.{k}", archive, parts) for k in stored}
    return {"state": state, "param_groups": settings}


def _require_equal(archive: Archive, what: str, saved: set[str], current: set[str]) -> None:
    if current - saved:
        raise _misfit(archive, f"{what} has {min(current - saved)} here but not there")
    if saved - current:
        raise _misfit(archive, f"{what} has {min(saved - current)} there but not here")


def _misfit(archive: Archive, cause: str) -> LayerwiseError:
    return LayerwiseError(
        f"The checkpoint {archive.folder} does not fit: {cause}. Nothing was loaded. Build the model and the "
        "optimizer as they were when it was saved."
    )
