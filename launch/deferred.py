"""A parallel model that has had no example, and so plans at its first training call."""

import contextlib
import copy
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.mesh import Mesh
from layerwise.runtime.module.own.alone import Noticeboard, new_name
from layerwise.runtime.module.own.buffers import Buffers, checksum, travels
from layerwise.runtime.module.own.handover import Handover
from layerwise.runtime.module.parallel import ParallelModule
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.optimizers import KINDS, optimizer_kind
from layerwise.runtime.ranks.groups import Ranks, world
from layerwise.runtime.split.shards import from_rank_0
from layerwise.runtime.split.whole import is_gathered
from layerwise.runtime.weights.distribute import require_same_model
from layerwise.runtime.weights.successors import handing_over, optimizers_of

NOT_COPIED = ("forward", "plan", "_router", "_handover")


@dataclass(frozen=True)
class Request:
    """What was asked of `parallelize`, all but the example."""

    parallelize: Callable[..., ParallelModule]  # takes the model, its call and the options
    options: Mapping[str, Any]
    device: torch.device
    replicas: int

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class DeferredModule(ParallelModule):
    """Until it has a plan, its weights are whole on every rank, and a call without gradients runs the plain model."""

    def __init__(self, module: nn.Module, request: Request, sync_weights: bool = True, sync_buffers: bool = True):
        nn.Module.__init__(self)
        job = world()
        self.module, self.training, self._request = module, module.training, request
        self.plan, self.ranks = None, Ranks(Mesh.of(job.size, 1, request.replicas), request.device)  # type: ignore[assignment]
        self.replicas, self.replica = request.replicas, job.rank * request.replicas // job.size
        self.require_backward_grad_sync = self.broadcast_buffers = True
        self._board, self._copies, self._evaluated = new_name(job), 0, False
        tensors = [*module.parameters(), *module.buffers()]
        self._is_hollow = request.options.get("weights") is not None or any(t.is_meta for t in tensors)
        self._refusals, self._handover = [], Handover(self)
        if self._is_hollow:
            self._refusals = [
                module.register_state_dict_pre_hook(refuse_hollow),
                module.register_load_state_dict_pre_hook(refuse_hollow),
            ]
        elif sync_weights:
            require_same_model(module, job)
            take_rank_0s(tensors if sync_buffers else list(module.parameters()), self.ranks)
        self._show_signature()

    def _show_signature(self) -> None:
        """Trainers read it to pick a batch's columns."""
        forward: Any = functools.partial(type(self).forward, self)
        with contextlib.suppress(TypeError, ValueError):
            forward.__signature__ = inspect.signature(self.module.forward)
        self.forward = forward  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._handover.is_on:
            return self._handover(args, kwargs)
        if torch.compiler.is_compiling():  # the programs are compiled already
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self.is_planned or self.plan.fallback:
            args, kwargs = moved((args, kwargs), self.ranks.device)
        if not self.is_planned:
            if is_gathered(self.module):
                return self.module(*args, **kwargs)
            if self._is_here() and not torch.is_grad_enabled():
                return self._evaluate(args, kwargs)
            self.plan_for(args, kwargs)
        self._router.buffers.broadcasts = self.broadcast_buffers
        return self._router(args, kwargs, self.require_backward_grad_sync)

    @property
    def is_planned(self) -> bool:
        return self.plan is not None

    def _is_here(self) -> bool:
        return not self._is_hollow and all(p.device == self.ranks.device for p in self.module.parameters())

    def unlike_ddp(self) -> str | None:
        if self.is_planned:
            return super().unlike_ddp()
        usual = {"strategy": (None, "auto", "data"), "replicas": (None, self.ranks.world.size)}
        for name in ("strategy", "replicas", "pin", "memory", "plan"):
            if self._request.options.get(name) not in usual.get(name, (None,)):
                return f"`{name}` is set"
        return None if self._is_here() else "the model's weights are not on the device"

    def _evaluate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self._evaluated and self.broadcast_buffers and self.ranks.world.size > 1:
            Noticeboard(self._board, Buffers(self.ranks)).share(list(self.module.buffers()))
        self._evaluated = True
        return self.module(*args, **kwargs)

    def plan_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Collective. What holds the model's parameters by now, such as an optimizer, keeps working."""
        module, job, options = self.module, self.ranks.world, dict(self._request.options)
        job.agree("the first training call", patient=True)  # rank 0 may be evaluating
        if not self._is_hollow:
            self._require_equal_weights()
        optimizers = optimizers_of(module)
        if options.get("optimizer") is None and options.get("plan") is None:
            options["optimizer"] = job.share(
                lambda: max(map(optimizer_kind, optimizers), key=KINDS.index, default=None)
            )
        for refusal in self._refusals:
            refusal.remove()
        own_buffers = self._evaluated or not self.broadcast_buffers
        kept = {} if self._is_hollow or not own_buffers else {n: b.clone() for n, b in module.named_buffers()}
        with draws_kept(self.ranks.device), handing_over(module, optimizers, self.ranks):
            planned = self._request.parallelize(module, args, kwargs, **options)
        for name, buffer in module.named_buffers():
            if name in kept and travels(buffer):
                buffer.data.copy_(kept[name])
        self._become(planned)
        self._router.buffers.due = not self._evaluated

    def _require_equal_weights(self) -> None:
        job, sums = self.ranks.world, {name: checksum([p]) for name, p in self.module.named_parameters()}
        first, *others = job.exchange("the first training call", sums)
        for rank, theirs in enumerate(others, 1):
            if odd := [name for name in first if theirs.get(name) != first[name]]:
                raise LayerwiseError(
                    f"Ranks 0 and {rank} have different values of '{odd[0]}' at the first training call. Load or "
                    "change weights alike on all ranks, or do it before wrapping the model, and leave `init_sync` on."
                )

    def _become(self, planned: ParallelModule) -> None:
        vars(self).update({name: vars(planned)[name] for name in ("plan", "ranks", "_router")})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        planned = super().__deepcopy__(memo) if self.is_planned else None
        other = memo[id(self)] = type(self).__new__(type(self))
        self._copies += 1
        state = {name: value for name, value in vars(self).items() if name not in NOT_COPIED}
        vars(other).update(
            copy.deepcopy(state, memo), plan=None, _board=f"{self._board}.copy{self._copies}", _handover=Handover(other)
        )
        DeferredModule._show_signature(other)
        if planned is not None:
            DeferredModule._become(other, planned)
        return other

    def release_graphs(self, streams: int | None = None) -> None:
        if self.is_planned:
            super().release_graphs(streams)

    def retune(self) -> None:
        if self.is_planned:
            super().retune()

    def programs(self) -> list[Runner]:
        return super().programs() if self.is_planned else []


def refuse_hollow(*_: Any) -> NoReturn:
    raise LayerwiseError(
        "This model gets its weights at its first call, so there are none to save or replace yet. Give `parallelize` "
        "an example call, or name the weights to start from as `weights=`."
    )


@torch.no_grad()
def take_rank_0s(tensors: list[Tensor], ranks: Ranks) -> None:
    for tensor in filter(travels, tensors if ranks.world.size > 1 else ()):
        first = from_rank_0(tensor, ranks).to(tensor.device)
        if first.data_ptr() != tensor.data_ptr() and not torch.equal(first, tensor):  # a mapped file stays shared
            tensor.copy_(first)


def moved(call: Any, device: torch.device) -> Any:
    """As DDP moves a call's tensors. Containers stay the caller's own if none needs to move."""
    if all(leaf.device == device for leaf in _torch.pytree.tree_leaves(call) if isinstance(leaf, Tensor)):
        return call
    return _torch.pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), call)


@contextlib.contextmanager
def draws_kept(device: torch.device) -> Iterator[None]:
    """Planning happens in the middle of the user's loop, whose random numbers must stay DDP's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
