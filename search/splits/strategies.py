"""Strategies and pins, as constraints on the one search."""

import difflib
import fnmatch
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from layerwise.errors import LayerwiseError
from layerwise.graph.factors import LABELS
from layerwise.graph.ir import Graph, Layer
from layerwise.graph.local import Split
from layerwise.graph.splits import degrees, to_labels
from layerwise.mesh import Mesh

Pins = Mapping[str, Mapping[str, int]]
BASELINES = ("data", "model", "owt", "sharded")
# Which of a storage's three forms a strategy allows: as computed, sharded inside a node, sharded over all.
NATURAL, ANY, SHARDED = (0,), (0, 1, 2), (2,)


@dataclass(frozen=True)
class Narrowing:
    # Sees a layer's candidates: the first is by sample, and `channel` is the position of the one by channel.
    splits: Callable[[Layer, Sequence[Split], int], Sequence[int]]
    storages: tuple[int, ...]
    generator: random.Random | None = None


def has_weights(layer: Layer) -> bool:
    return any(value.kind == "parameter" for value in layer.operands)


def follows(splits: Sequence[Split]) -> list[int]:
    return [index for index, split in enumerate(splits) if set(to_labels(split)) <= {"sample", "channel", "head", None}]


def by_channel(layer: Layer, splits: Sequence[Split], channel: int) -> Sequence[int]:
    return [channel] if has_weights(layer) else follows(splits)


def one_weird_trick(layer: Layer, splits: Sequence[Split], channel: int) -> Sequence[int]:
    if has_weights(layer):
        is_linear = layer.rule.flops and "reduce" in layer.rule.sizes and not layer.is_convolution
        return [channel if is_linear else 0]
    return follows(splits)


def strategy(name: str) -> Narrowing:
    fixed = {
        "auto": Narrowing(lambda _, splits, __: range(len(splits)), ANY),
        "data": Narrowing(lambda *_: [0], NATURAL),
        "sharded": Narrowing(lambda *_: [0], SHARDED),
        "model": Narrowing(by_channel, NATURAL),
        "owt": Narrowing(one_weird_trick, NATURAL),
    }
    kind, _, seed = name.partition(":") if isinstance(name, str) else ("", "", "")
    if kind == "random" and seed.isascii() and seed.isdigit():
        generator = random.Random(int(seed))
        return Narrowing(lambda _, splits, __: [generator.randrange(len(splits))], ANY, generator)
    if not isinstance(name, str) or name not in fixed:
        raise LayerwiseError(f"Unknown strategy {name!r}. Use one of {', '.join(fixed)} or random:SEED.")
    return fixed[name]


def check_pins(pins: Pins, ranks: int) -> None:
    example = "such as {'features.*': {'height': 2}}"
    if not isinstance(pins, Mapping):
        raise LayerwiseError(f"`pin` maps module names to degrees, {example}, and cannot be {pins!r}.")
    for pattern, pin in pins.items():
        if not isinstance(pattern, str) or not isinstance(pin, Mapping) or not pin:
            raise LayerwiseError(f"Pin {pattern!r} must map a module name to degrees, {example}.")
        for factor, degree in pin.items():
            if factor not in LABELS:
                raise LayerwiseError(f"Pin '{pattern}' names the factor {factor!r}. Use one of {', '.join(LABELS)}.")
            if type(degree) is not int or degree < 1:
                raise LayerwiseError(f"Pin '{pattern}' gives {factor} the degree {degree!r}. Use a positive integer.")
        if ranks % math.prod(pin.values()):
            raise LayerwiseError(
                f"Pin '{pattern}' needs {math.prod(pin.values())} ranks, which does not divide the {ranks} there are. "
                "Use degrees whose product does."
            )


def match_pins(graph: Graph, pins: Pins) -> dict[Layer, tuple[str, dict[str, int]]]:
    """Each matched layer's last matching pattern, and the part of its pin that the layer has factors for."""
    found: dict[Layer, tuple[str, dict[str, int]]] = {}
    for pattern, pin in pins.items():
        globs = pattern, f"{pattern}.*"
        layers = [x for x in graph.layers if x.name == pattern or any(fnmatch.fnmatchcase(x.module, g) for g in globs)]
        if not layers:
            names = list(dict.fromkeys(layer.module for layer in graph.layers if layer.module))
            close = difflib.get_close_matches(pattern, names, 3) or names[:3]
            raise LayerwiseError(
                f"Pin '{pattern}' matches no module that the model calls. Names look like: {', '.join(close)}."
            )
        for layer in layers:
            found[layer] = pattern, {f: degree for f, degree in pin.items() if f == "sample" or f in layer.rule.sizes}
    return found


def satisfying(splits: Sequence[Split], pin: Mapping[str, int], mesh: Mesh) -> list[int]:
    found = (degrees(split, mesh) for split in splits)
    return [index for index, own in enumerate(found) if pin and all(own.get(f, 1) == d for f, d in pin.items())]


def impossible(pattern: str, pin: Mapping[str, int], layers: Sequence[Layer]) -> LayerwiseError:
    layer = max(layers, key=lambda layer: len(pin.keys() & layer.rule.sizes.keys()))
    sizes = ", ".join(f"{factor} {size}" for factor, size in layer.rule.sizes.items() if factor in LABELS)
    has = f"has the factors {sizes}" if sizes else f"runs {layer.op_name}, which cannot be split"
    return LayerwiseError(
        f"No layer that pin '{pattern}' matches can be split as {dict(pin)}: '{layer.name}' {has}, and no shard may be "
        "empty. Pin another factor or a smaller degree."
    )
