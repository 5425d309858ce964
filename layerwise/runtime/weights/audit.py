"""Finds the tensors of a meta model to which more was done than its initialiser methods would do again.

A meta tensor has no values, but its version counts the writes to it. Each initialiser is run on fresh meta tensors, and
its writes are taken off those counts. What is left over came from elsewhere. `scan` finds the writes that do not count.
"""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.runtime.weights import scan
from layerwise.runtime.weights.initialisers import (
    METHODS,
    Address,
    Initialiser,
    among_copies,
    hollowed,
    initialisers,
    is_hugging_face,
    lineage,
    places_of,
    tensors_of,
)


@dataclass
class Audit:
    """Each wanted tensor goes by the place where it was made."""

    makers: list[Address] = field(default_factory=list)
    shared: dict[Address, list[Address]] = field(default_factory=dict)  # its other places, if tied before initialisers
    doubts: dict[Address, str] = field(default_factory=dict)  # why they would not give its value
    culprits: set[str] = field(default_factory=set)  # modules whose constructors write unseen
    unused: set[str] = field(default_factory=set)  # modules whose `init_weights` building the model leaves out
    by_caller: str | None = None  # the script does


def versions(tensors: Mapping[Address, Tensor]) -> dict[Address, int]:
    return dict(zip(tensors, _torch.versions(tensors.values()), strict=True))


def is_copy(tensors: Mapping[Address, Tensor]) -> bool:
    """Whether they were all copied or moved to the meta device, which starts the counts again."""
    return not any(_torch.versions(t for t in tensors.values() if isinstance(t, nn.Parameter)))


def audit(module: nn.Module, wanted: Iterable[Address]) -> Audit:
    tensors, result = places_of(module), Audit()
    names = {name for _, name in tensors}
    by_class = {type(part): part for part in module.modules()}
    findings = {kind: scan.in_constructor(part, names) for kind, part in by_class.items()}
    found = {path: findings[type(part)] for path, part in module.named_modules()}
    callers = scan.in_callers(module, names)
    assigned = callers.assigned.union(*(each.assigned for each in findings.values()))
    ties: dict[int, list[Address]] = {}
    for place in wanted:
        ties.setdefault(id(tensors[place]), []).append(place)
    for places in ties.values():
        places.sort(key=lambda place: (place[0].rpartition(".")[2], place[1]) in assigned)
    others = {maker: rest for maker, *rest in ties.values()}
    result.makers = list(others)
    left, not_reset = _left_over(module, tensors, others, found, result.unused)
    copied = is_copy({place: tensor for place, tensor in tensors.items() if tensor.is_meta})
    for place, rest in others.items():
        is_parameter, above = isinstance(tensors[place], nn.Parameter), lineage(place[0])
        uncounted = copied or among_copies(module, place[0]) is not None
        reasons = {p: found[p].traceless or (found[p].write if uncounted else None) for p in above if is_parameter}
        result.culprits.update(path for path, reason in reasons.items() if reason)
        if is_parameter:
            result.by_caller = callers.traceless
        if rest and left[place] > 0:
            left[place] -= sum(left.get(other, 0) for other in rest)
            result.shared[place] = rest
        if culprit := next(((p, reason) for p, reason in reasons.items() if reason), None):
            result.doubts[place] = f"{type(module.get_submodule(culprit[0])).__name__}.__init__ {culprit[1]}"
        elif left[place] > 0:
            result.doubts[place] = "it was written outside the initialiser methods"
        elif place in not_reset and not uncounted:
            result.doubts[place] = "it was copied or replaced after its module had initialised it"
    return result


def _left_over(
    module: nn.Module,
    tensors: Mapping[Address, Tensor],
    others: Mapping[Address, list[Address]],
    found: Mapping[str, scan.Findings],
    unused: set[str],
) -> tuple[dict[Address, int], set[Address]]:
    """The writes that no initialiser explains, and the parameters that lack even those of torch's own reset.

    For a tied tensor's later places, it gives the writes that the maker's ancestors would make there.
    It adds to `unused`.
    """
    counts = versions(tensors)
    left, not_reset = {place: counts[place] for place in others}, set[Address]()
    tied = {other: maker for maker, rest in others.items() for other in rest}
    groups: dict[tuple[str, str], dict[str, Initialiser]] = {}  # one walk of `_init_weights` is one group
    for path in dict.fromkeys(path for path, _ in (*others, *tied)):
        for each in initialisers(module, path):
            groups.setdefault((each.path, each.name), {})[each.target] = each

    def is_torchs(path: str, name: str) -> bool:
        return name in METHODS[:2] and getattr(groups[path, name][path].run, "__module__", "").startswith("torch.nn.")

    calls = {(path, name): found[path].calls.count(name) + is_torchs(path, name) for path, name in groups}
    with hollowed(module), torch.device("meta"):
        for path, name in sorted(groups, key=lambda key: (not calls[key], -len(lineage(key[0])))):  # the likely first
            part, group = module.get_submodule(path), groups[path, name]
            put_off = name == "_init_weights" and is_hugging_face(part) and "_is_hf_initialized" not in vars(part)
            if put_off or among_copies(module, path) is not None:  # transformers skips it on the meta device
                continue
            writes = _writes(module, path, group.values())
            for other, maker in tied.items():
                left[other] = left.get(other, 0) + writes[other] * (path in lineage(maker[0]))
            own = {place: count for place, count in writes.items() if count and place in others}
            # `Module.to` replaces buffers, and a tie may have come before or after.
            sure = [place for place in own if isinstance(tensors[place], nn.Parameter)]
            for run in range(max(calls[path, name], 1)):
                if not all(left[place] >= own[place] for place in sure):
                    not_reset.update(sure if is_torchs(path, name) and not run else ())
                    by_ancestor = any(calls.get((p, other)) for p in lineage(path)[1:] for other in METHODS[2:])
                    if name == "init_weights" and by_ancestor and not calls[path, name]:
                        unused.add(path)
                    break
                left.update({place: max(left[place] - count, 0) for place, count in own.items()})
    return left, not_reset


def _writes(module: nn.Module, path: str, group: Iterable[Initialiser]) -> Counter[Address]:
    def now() -> dict[Address, Tensor]:
        parts = module.get_submodule(path).named_modules(prefix=path)
        return {(own, name): tensor for own, part in parts for name, tensor in tensors_of(part).items()}

    before = now()
    counts = versions(before)
    for each in group:
        # timm's constructors pass this, since the submodules have just reset themselves.
        flags = {"needs_reset": False} if "needs_reset" in inspect.signature(each.run).parameters else {}
        with contextlib.suppress(RuntimeError):  # it reads values, so no constructor ran it on the meta device
            each.run(**flags)
    after = now()
    return Counter({p: n - (counts[p] if before.get(p) is after[p] else 0) for p, n in versions(after).items()})
