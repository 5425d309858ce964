"""Which of a call's outputs a loss is likely to read, going by how they are made from each other."""

from collections.abc import Iterable

from layerwise.graph.ir import Graph, Value


def base_of(value: Value) -> Value:
    while (layer := value.producer) and any(layer.results[index] is value for index in layer.autograd.views):
        value = layer.operands[0]
    return value


def behind(graph: Graph, ends: Iterable[Value]) -> set[Value]:
    """What the gradients of `ends` flow to, without `ends` themselves unless one flows to another."""
    starts, found = set(ends), set[Value]()
    for layer in reversed(graph.layers):
        if not (starts.isdisjoint(layer.results) and found.isdisjoint(layer.results)):
            found.update(layer.operands[index] for index in layer.autograd.trained)
    return found


def loss_beside(value: Value) -> Value | None:
    """For a chunked head's logits, also scaled or cast, the loss that the same layer makes of them."""
    while (layer := value.producer) and layer.rule.cheap and len(layer.operands) == 1:
        value = layer.operands[0]
    return layer.results[0] if layer and "chunks" in layer.traits and value is not layer.results[0] else None


def sources_of(graph: Graph, ends: Iterable[Value]) -> set[int]:
    """The outputs from which one of `ends` is computed."""
    bases = set(map(base_of, ends))
    found = behind(graph, bases)
    losses = found | bases
    return {i for i, value in enumerate(graph.outputs) if base_of(value) in found or loss_beside(value) in losses}


def likely_read(graph: Graph) -> frozenset[int]:
    """A loss, and not the logits behind it; logits, and not the hidden states behind them."""
    trained = {index: value for index, value in enumerate(graph.outputs) if value.differentiable}
    return frozenset(trained.keys() - sources_of(graph, trained.values()) if len(trained) > 1 else trained)


def behind_a_loss(graph: Graph) -> set[int]:
    """The outputs of which the model has made a loss itself."""
    losses = [value for value in graph.outputs if value.differentiable and not value.shape]
    return sources_of(graph, losses) if losses and len(graph.outputs) > 1 else set()
