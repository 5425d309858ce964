"""An output that the model also computes another from, such as a hidden state.

Autograd sees a program as one node, so it has only that part of the output's gradient which comes from outside.
"""

import weakref
from collections.abc import Collection, Mapping

from torch import Tensor

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.graph.ir import Graph
from layerwise.graph.outputs import sources_of


class WatchedOutput:
    def __init__(self, output: Tensor) -> None:
        self.output, self.hooks = weakref.ref(output), _torch.hook_table(output)

    @property
    def is_watched(self) -> bool:
        return bool(self.hooks) or ((output := self.output()) is not None and output.retains_grad)


def refuse_if_watched(graph: Graph, inner: Mapping[int, WatchedOutput], seeds: Collection[int]) -> None:
    watched = {index for index, output in inner.items() if output.is_watched}
    if watched and (found := watched & sources_of(graph, (graph.outputs[seed] for seed in seeds))):
        raise LayerwiseError(
            f"The output '{graph.outputs[min(found)].name}' has a hook or `retain_grad`, but part of its gradient "
            "stays inside the model's program. Put `register_full_backward_hook` on the module that makes it."
        )
