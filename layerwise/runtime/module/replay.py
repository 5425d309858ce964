"""Runs a call's forward again, for a backward that its first run cannot serve.

A program's backward uses up its activations, and gives the mean gradient. `autograd.grad` may ask for a parameter's
gradient of the rank's own loss, and with `retain_graph` for another backward after it. Neither is known at the forward.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.graph.ir import Graph, SecondUpdate, Value
from layerwise.graph.rules.normalisation import running_statistics


class CallStart:
    """What one call started from."""

    def __init__(self, given: Mapping[Value, Tensor], kept: Sequence[Value], random_state: Tensor | None) -> None:
        self.given, self.random_state = given, random_state
        self.before = {value: given[value].clone() for value in kept}
        self.watched: list[Tensor] = []
        self.versions: list[int] = []

    def watch(self, tensors: list[Tensor]) -> None:
        self.watched, self.versions = tensors, _torch.versions(tensors)

    def again(self, graph: Graph) -> dict[Value, Tensor]:
        """The call's tensors, with copies of the buffers that it changes."""
        if _torch.versions(self.watched) != self.versions:
            raise changed_in_place()
        copies = {buffer: self.before.get(buffer, self.given[buffer]).clone() for buffer, _ in graph.updates}
        return {**self.given, **self.before, **copies}

    def second_terms(self, updates: Sequence[SecondUpdate]) -> list[Tensor]:
        """Just after the forward: what it added to each buffer, beside its decay."""
        return [self.given[buffer] - decay * self.before[buffer] for buffer, decay in updates]


def changed_in_place() -> LayerwiseError:
    return LayerwiseError("A parameter or input changed in place between forward and backward. Change it after.")


def buffers_to_keep(graph: Graph) -> list[Value]:
    """Those that the call changes, and whose old values matter to its outputs or to a second update."""
    behind = set(graph.outputs)
    for layer in reversed(graph.layers):
        if not behind.isdisjoint(layer.results):
            unread = {operand.index for operand in running_statistics(layer)}
            behind.update(value for index, value in enumerate(layer.operands) if index not in unread)
    behind.update(update.buffer for update in graph.second_updates)
    return [buffer for buffer, _ in graph.updates if buffer in behind]


def update_again(graph: Graph, given: Mapping[Value, Tensor], terms: Sequence[Tensor]) -> None:
    """What recomputation in the user's `checkpoint` calls would do."""
    for (buffer, decay), term in zip(graph.second_updates, terms, strict=True):
        given[buffer].data.mul_(decay).add_(term)
