"""Tells whether two graphs compute the same, also from one rank to another."""

import hashlib
import zlib

from layerwise.graph.ir import Graph, Value


def digest(value: object) -> int:
    """Of what it reads as, so that it is the same on every rank."""
    text = repr(value).encode()
    return zlib.crc32(text) << 30 ^ zlib.adler32(text)


def fingerprint(graph: Graph) -> str:
    layers = graph.constants + graph.layers
    given = (*graph.inputs, *graph.parameters, *graph.buffers)
    numbers = {value: number for number, value in enumerate((*given, *(v for layer in layers for v in layer.results)))}

    def source(value: Value) -> object:
        if value.stored in numbers:
            return numbers[value.stored]
        return value.data is not None and value.data.tolist()

    ends = [*graph.outputs, *(value for pair in graph.updates for value in pair)]
    wiring = [source(value) for value in (*(operand for layer in layers for operand in layer.operands), *ends)]
    forms = [(value.name, value.shape, value.dtype, value.shared, value.differentiable) for value in given]
    calls = [(layer.name, layer.describe(), layer.grad_enabled, layer.autocast, layer.checkpoint) for layer in layers]
    text = repr((forms, calls, wiring)).replace(f"index={graph.device.index})", ")")
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
