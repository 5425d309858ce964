"""Follows one element of a tensor back through the layers that made it."""

import torch

from layerwise.graph import operators
from layerwise.graph.factors import Operand
from layerwise.graph.ir import Layer
from layerwise.graph.rules.attention.terms import Element, Linear, is_fixed, same_size
from layerwise.graph.rules.common import aten

WHOLE = (torch.int32, torch.int64)  # in narrower types, sums of positions wrap
COPIES = (aten.detach.default, aten.alias.default, aten.clone.default, aten.contiguous.default, aten.expand.default)
SIGNS = {aten.add.Tensor: 1, aten.add.Scalar: 1, aten.sub.Tensor: -1, aten.sub.Scalar: -1}
RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
LARGEST_NUMBER = 2**24  # of those that a sum may hold, so that it cannot wrap
DEEPEST = 40  # layers that are followed, which bounds the time spent on a mask that is something else


def broadcast_from(layer: Layer, operand: Operand, at: tuple[Linear, ...]) -> Element:
    value = layer.operands[operand.index]
    pairs = zip(at[len(at) - len(value.shape) :], value.shape, strict=True)
    return Element(value, tuple(Linear() if same_size(size, 1) else place for place, size in pairs))


def reshaped_from(element: Element, shape: tuple[int, ...]) -> list[Linear] | None:
    """From the innermost dim outwards: `flat` is the place within dims that have been merged, of `size` in all."""
    given = [pair for pair in zip(element.at, element.value.shape, strict=True) if not same_size(pair[1], 1)]
    found, flat, size = list[Linear](), Linear(), 1
    for wanted in reversed(shape):
        if same_size(wanted, 1):
            found.append(Linear())
        elif size == 1 and given and same_size(given[-1][1], wanted):
            found.append(given.pop()[0])
        else:
            while size % wanted and given and is_fixed(given[-1][1]):
                place, length = given.pop()
                flat, size = flat + place * size, size * length
            if size % wanted or (parts := flat.divided(wanted)) is None:
                return None
            flat, size = parts[0], size // wanted
            found.append(parts[1])
    return found[::-1]


def moved_from(element: Element) -> Element | None:
    """The element that this is a copy of, if its layer only moves elements."""
    layer, at = element.value.producer, list(element.at)
    if layer is None or not layer.operands:
        return None
    op, a, source = layer.op, layer.arguments, layer.operands[0]
    if any((size <= 1 and not is_fixed(size)) or size == 0 for size in (*source.shape, *element.value.shape)):
        return None
    if op in COPIES or (op is operators.cast and a["dtype"] == source.dtype):
        return broadcast_from(layer, a["input" if op is operators.cast else "self"], element.at)
    found: list[Linear] | None = None
    if op is aten.reshape.default:
        found = reshaped_from(element, source.shape)
    elif op is aten.permute.default:
        found = [place for _, place in sorted(zip((dim % len(at) for dim in a["dims"]), at, strict=True))]
    elif op is aten.transpose.int and at:
        at[a["dim0"]], at[a["dim1"]], found = at[a["dim1"]], at[a["dim0"]], at
    elif op is aten.slice.Tensor and is_fixed(start := a["start"] or 0, a["step"]) and start >= 0:
        at[a["dim"]], found = at[a["dim"]] * a["step"] + start, at
    elif op is aten.select.int and is_fixed(a["index"]) and a["index"] >= 0:
        at.insert(a["dim"] % len(source.shape), Linear.number(a["index"]))
        found = at
    elif op is aten.repeat.default:
        times = a["repeats"][len(at) - len(source.shape) :]
        if all(same_size(n, 1) or same_size(size, 1) for n, size in zip(times, source.shape, strict=True)):
            return broadcast_from(layer, a["self"], element.at)
    elif op is aten.repeat_interleave.self_int and a["dim"] is not None and at:
        if parts := at[a["dim"]].divided(a["repeats"]):
            at[a["dim"]], found = parts[0], at
    elif op is aten.index.Tensor and sum(bool(x and x.dtype in WHOLE) for x in a["indices"]) == len(source.shape):
        at = [integer(broadcast_from(layer, index, element.at)) for index in a["indices"]]
        found = at if all(map(Linear.lies_within, at, source.shape)) else None
    return None if found is None else Element(source, tuple(found))


def origin(element: Element) -> Element:
    while (earlier := moved_from(element)) is not None:
        element = earlier
    return element


def argument(layer: Layer, name: str, at: tuple[Linear, ...], depth: int = DEEPEST) -> Linear | None:
    """An argument of an elementwise layer, if it is an integer."""
    item = layer.arguments[name]
    if isinstance(item, Operand):
        return integer(broadcast_from(layer, item, at), depth - 1) if item.dtype in WHOLE else None
    is_int = isinstance(item, int) and not isinstance(item, bool)
    return Linear.number(item) if is_int and abs(item) <= LARGEST_NUMBER else None


def integer(element: Element, depth: int = DEEPEST) -> Linear:
    """An element of a tensor whose dtype is one of `WHOLE`."""
    element = origin(element)
    layer = element.value.producer
    found = computed(layer, element.at, depth) if layer is not None and depth > 0 else None
    return Linear.of(element) if found is None else found


def computed(layer: Layer, at: tuple[Linear, ...], depth: int) -> Linear | None:
    op, a = layer.op, layer.arguments
    if op in RANGES and is_fixed(step := a.get("step", 1)):
        start = argument(layer, "start", at) if "start" in a else Linear()
        return start and start + at[0] * step
    if op is operators.filled:
        return argument(layer, "value", at)
    if op is operators.cast:
        found = argument(layer, "input", at, depth)
        narrows = a["dtype"] != torch.int64
        return None if found is None or (narrows and any(isinstance(x, Element) for x, _ in found.terms)) else found
    if op in SIGNS and is_fixed(a["alpha"]):
        left, right = argument(layer, "self", at, depth), argument(layer, "other", at, depth // 2)
        return left and right and left + right * (SIGNS[op] * a["alpha"])
    if op is aten.diff.default and same_size(a["n"], 1) and a["append"] is None and a["self"].dtype in WHOLE:
        place = at[a["dim"]] - (a["prepend"].shape[a["dim"]] if a["prepend"] else 0)
        if place.least >= 0:
            before, after = (Element(layer.operands[0], with_place(at, a["dim"], place + n)) for n in (0, 1))
            return integer(after, depth // 2) - integer(before, depth // 2)
    return None


def with_place(at: tuple[Linear, ...], dim: int, place: Linear) -> tuple[Linear, ...]:
    return tuple(place if own == dim % len(at) else old for own, old in enumerate(at))
