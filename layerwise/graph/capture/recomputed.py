"""A buffer that changes inside the user's `checkpoint` changes once more when backward runs that code again.

A program does not run it again. It repeats the change instead, which is exact for `new = decay × old + term`: a
normalisation's running statistics, and a counter. Any other change is not captured.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from layerwise.errors import CaptureError
from layerwise.graph.ir import Graph, Layer, SecondUpdate, Value
from layerwise.graph.rules.normalisation import running_statistics


def second_updates(graph: Graph, written: Mapping[Value, int], order: Sequence[Layer]) -> list[SecondUpdate]:
    """`written` has the `checkpoint` call in which each buffer changed, and `order` the layers as they were called."""
    if not written:
        return []
    places = {layer: place for place, layer in enumerate(order)}
    uses = Counter([*(value for value, _, _ in graph.uses()), *graph.outputs])
    reached = checkpoints_behind_outputs(graph)
    found = []
    for buffer, final in graph.updates:
        region = written.get(buffer, 0)
        if not region or region not in reached:
            continue
        layer = final.producer
        decay = decay_of(layer, buffer) if layer and uses[buffer] == 1 and not uses[final] else None
        # torch stops running the code again at the last operator that saves a tensor.
        last = max(
            (places.get(each, -1) for each in graph.layers if each.checkpoint == region and saves(each)), default=-1
        )
        if decay is None or layer is None or places.get(layer, len(order)) > last:
            raise CaptureError(f"it changes buffer '{buffer.name}' inside `checkpoint`, where backward does so again")
        found.append(SecondUpdate(buffer, decay))
    return found


def decay_of(layer: Layer, buffer: Value) -> float | None:
    if buffer not in layer.operands:
        return None
    if running_statistics(layer):
        return 1 - float(layer.arguments["momentum"])
    return 1 if "adds" in layer.traits and layer.operands[0] is buffer else None


def saves(layer: Layer) -> bool:
    needs = layer.autograd
    return bool(needs.saved_operands or needs.saved_results or needs.private_bytes)


def checkpoints_behind_outputs(graph: Graph) -> set[int]:
    """Those that backward passes through. DDP, looking for unused parameters, starts it at every output."""
    values, regions = set(graph.outputs), set()
    for layer in reversed(graph.layers):
        if any(layer.results[index] in values for index in layer.autograd.outputs):
            values.update(layer.operands[index] for index in layer.autograd.trained)
            regions.add(layer.checkpoint)
    return regions
