"""Gives a meta model the values that building it for real would, or refuses.

Initialiser methods are run one submodule at a time, so that no rank holds the whole model. Where they would not give
a tensor's value, rank 0 runs the nearest constructor that can be repeated.
"""

from collections.abc import Iterator, Mapping
from functools import cache, partial

import torch
from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.host_memory import usable_bytes
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.shards import from_rank_0
from layerwise.runtime.weights.audit import Audit, audit
from layerwise.runtime.weights.initialisers import (
    Address,
    among_copies,
    hollowed,
    initialisers,
    is_hugging_face,
    lineage,
    places_of,
    replay,
)
from layerwise.runtime.weights.rebuild import rebuild, repeats


def fresh_values(module: nn.Module, wanted: Mapping[Address, Tensor], ranks: Ranks) -> Iterator[tuple[Tensor, Tensor]]:
    """Each wanted tensor with rank 0's whole value. One that comes twice has the later. Collective."""
    world = ranks.world
    found, rebuilt = world.share(partial(_decide, module, wanted))
    by_part: dict[str, dict[Address, Tensor]] = {}
    for place in found.makers:
        if rebuilt.isdisjoint(lineage(place[0])):
            by_part.setdefault(place[0], {})[place] = wanted[place]
    seed = _draw_seed() if any(among_copies(module, path) for path in by_part) else 0
    unset: list[Address] = []
    with hollowed(module):
        for tensors in by_part.values():
            run = partial(replay, module, tensors, found.shared, found.unused, ranks.device, seed)
            values = world.together("initialising", run)
            made: list[Address] = world.share(partial(list, values))
            for place in made:
                value = values.pop(place) if place in values else torch.empty_like(wanted[place], device=ranks.device)
                yield wanted[place], from_rank_0(value, ranks)
            unset += [place for place in tensors if place not in made]
    if unset:
        doubts = dict.fromkeys(unset, "nothing initialises all of it")
        rebuilt |= world.share(partial(_constructors, module, found, doubts, False))
    for path in sorted(path for path in rebuilt if rebuilt.isdisjoint(lineage(path)[1:])):
        yield from _from_constructor(module, path, {place: wanted[place] for place in found.makers}, ranks)


def _draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


def _decide(module: nn.Module, wanted: Mapping[Address, Tensor]) -> tuple[Audit, set[str]]:
    found = audit(module, wanted)
    if found.by_caller:
        raise _refusal(module, found.makers[0], f"the code that built the model {found.by_caller}")
    return found, _constructors(module, found, found.doubts, True)


def _constructors(module: nn.Module, found: Audit, doubts: Mapping[Address, str], may_replay: bool) -> set[str]:
    """The modules to build again, so that each doubtful tensor gets its value."""
    tensors, chosen = places_of(module), set()
    is_repeatable = cache(lambda path: repeats(module.get_submodule(path)))

    def is_stock(path: str) -> bool:
        """transformers' own models end by initialising all that their constructors wrote, except on the meta device."""
        part = module.get_submodule(path)
        return is_hugging_face(part) and type(part).__module__.startswith("transformers.") and is_repeatable(path)

    @cache
    def serves(path: str) -> bool:
        """Nothing above it sets its tensors, and no tie leads out of it."""
        setters = {each.path for each in initialisers(module, path)} | found.culprits
        if not setters.isdisjoint(lineage(path)[1:]) or not is_repeatable(path):
            return False
        own = {id(tensor) for tensor in places_of(module.get_submodule(path)).values()}
        return all(path in lineage(place[0]) for place, tensor in tensors.items() if id(tensor) in own)

    for place, why in doubts.items():
        above = lineage(place[0])
        if may_replay and found.culprits.isdisjoint(above) and any(map(is_stock, above)):
            continue
        if (path := next(filter(serves, above), None)) is None:
            raise _refusal(module, place, why)
        part = module.get_submodule(path)
        if path not in chosen and 2 * sum(t.nbytes for t in part.parameters()) > usable_bytes():
            raise _refusal(module, place, f"{why}, and {type(part).__name__} is too big to build on this host")
        chosen.add(path)
    return chosen


def _from_constructor(
    module: nn.Module, path: str, wanted: Mapping[Address, Tensor], ranks: Ranks
) -> Iterator[tuple[Tensor, Tensor]]:
    inside = {(p, name): (p.removeprefix(path).lstrip("."), name) for p, name in wanted if path in lineage(p)}
    seed, values = _draw_seed(), dict[Address, Tensor]()

    def build() -> None:
        values.update(rebuild(module.get_submodule(path), seed))
        for place, own in inside.items():
            if values[own].is_meta:
                raise _refusal(module, place, "its constructor always puts it there")

    ranks.world.share(build)
    for place, own in inside.items():
        like = wanted[place]
        value = values.pop(own).to(like.dtype) if ranks.rank == 0 else torch.empty_like(like, device=ranks.device)
        yield like, from_rank_0(value, ranks)


def _refusal(module: nn.Module, place: Address, why: str) -> LayerwiseError:
    return LayerwiseError(
        f"{'.'.join(filter(None, place))} is on the meta device, and {why}, so its value is lost. Set it in a "
        f"`reset_parameters` method of {type(module.get_submodule(place[0])).__name__} or of a module above it, or "
        "build the model on the CPU, or pass `weights=` if the state dict holds it."
    )
