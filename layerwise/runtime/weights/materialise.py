"""Fills a module on the meta device, so that each rank only ever keeps its own shards."""

import os
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.files import user_path
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.shards import Sharding, dense_strides
from layerwise.runtime.weights.fresh import fresh_values
from layerwise.runtime.weights.initialisers import places_of
from layerwise.runtime.weights.weight_files import Weight, open_weights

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
        found = open_weights(user_path(weights), ranks.world, module)
        filled = ranks.world.together("reading the weights", lambda: _read(module, found, weights, sharding_of))
    if wanted := {place: t for place, t in places_of(module).items() if t.is_meta and id(t) not in filled}:
        for tensor, value in fresh_values(module, wanted, ranks):
            filled[id(tensor)] = tensor, _own_copy(sharding_of(tensor).take(value), tensor, ranks.device)
            del value  # before the next is made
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
