"""A parallel model's weights, whole again."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from layerwise._torch import relist_weights, tensor_tables
from layerwise.errors import LayerwiseError
from layerwise.runtime.ranks.agreement import name_ranks
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split import assignment, history
from layerwise.runtime.split.shards import from_rank_0
from layerwise.runtime.split.tensor import SplitTensor, local, shard_of, whole

_gathered: list[nn.Module] = []


def is_gathered(module: nn.Module) -> bool:
    """Whether the user's module is inside `gathered`, and so holds whole weights."""
    return module in _gathered


def unwrap(model: nn.Module, call: str) -> tuple[nn.Module, Ranks]:
    """The user's module and its ranks. `torch.compile` may have wrapped the parallel model."""
    module, ranks = getattr(model, "module", None), getattr(model, "ranks", None)
    if not isinstance(module, nn.Module) or not isinstance(ranks, Ranks):
        raise LayerwiseError(f"`{call}` takes the model that `parallelize` returned, not a {type(model).__name__}.")
    return module, ranks


def agree_on_weights(ranks: Ranks, call: str) -> None:
    """All ranks are in `call`, and their shards are up to date and belong together."""
    assignment.reconcile(ranks)
    history.agree(ranks, call)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Whole CPU tensors that load into the plain model on rank 0, and `{}` elsewhere. Every rank must call it."""
    module, ranks = unwrap(model, "full_state_dict")
    agree_on_weights(ranks, "full_state_dict")
    state = module.state_dict(keep_vars=True)
    result: OrderedDict[str, Any] = OrderedDict()
    copies: dict[int, Tensor] = {}  # tied weights stay tied
    for name, value in state.items():
        if isinstance(value, Tensor):
            if id(value) not in copies:
                full = whole(value).detach()
                copies[id(value)] = full.to("cpu", copy=True) if ranks.rank == 0 else value
            value = copies[id(value)]
        result[name] = value
    vars(result).update(vars(state))  # the modules' versions, which `load_state_dict` reads
    return result if ranks.rank == 0 else {}


@contextmanager
def gathered(model: nn.Module) -> Iterator[nn.Module]:
    """The plain model with whole weights and rank 0's buffers, for any rank to use alone. All must enter.

    On leaving, the ranks wait for each other however long that takes, and all keep rank 0's changes to the weights.
    """
    module, ranks = unwrap(model, "gathered")
    agree_on_weights(ranks, "gathered")
    stored, buffers = list(module.parameters()), list(module.buffers())
    with torch.inference_mode(False):
        plain = [nn.Parameter(whole(p), p.requires_grad) if isinstance(p, SplitTensor) else p for p in stored]
    _share_buffers(buffers, ranks)
    swap_parameters(module, stored, plain)
    _gathered.append(module)
    try:
        yield module
    except Exception:
        with suppress(LayerwiseError):
            ranks.world.agree("the end of gathered", (True,))
        raise
    finally:
        _gathered.remove(module)
        swap_parameters(module, plain, stored)
    failures = ranks.world.agree("the end of gathered", (False,), patient=True)
    if failed := [rank for rank, (failure,) in enumerate(failures) if failure]:
        raise LayerwiseError(f"The block under `gathered` raised an exception on {name_ranks(failed)}.")
    with torch.no_grad():
        # Writes through `.data` leave no trace, so every weight is sent, changed or not.
        for parameter, full in zip(stored, plain, strict=True):
            local(parameter).data.copy_(shard_of(parameter, from_rank_0(full, ranks)))
    _share_buffers(buffers, ranks)


def _share_buffers(buffers: list[Tensor], ranks: Ranks) -> None:
    for buffer in buffers:
        if 0 not in buffer.stride():
            buffer.data.copy_(from_rank_0(buffer.data, ranks))


def swap_parameters(module: nn.Module, olds: Sequence[Tensor], news: Sequence[Tensor]) -> None:
    replacements = {id(old): new for old, new in zip(olds, news, strict=True)}
    for part in module.modules():
        parameters, _ = tensor_tables(part)
        for name, parameter in parameters.items():
            parameters[name] = replacements.get(id(parameter), parameter)
        if isinstance(part, nn.RNNBase):
            relist_weights(part)
