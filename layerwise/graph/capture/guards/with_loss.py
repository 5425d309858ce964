"""The user's `loss(model, batch)` as a module. The observer reads this file as the user's, to reach `loss`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from layerwise import _torch
from layerwise.graph.capture.selection import OutputKeys, keys_for_call, selected

Loss = Callable[[Any, Any], Tensor]


class Unwrapped(nn.Module):
    """What the loss gets for the parallel model while it is captured."""

    def __init__(self, module: nn.Module, replica: int, replicas: int, outputs: OutputKeys | None) -> None:
        super().__init__()
        self.module, self.replica, self.replicas, self.outputs = module, replica, replicas, outputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return selected(self.module(*args, **kwargs), keys_for_call(self.module, {"outputs": self.outputs}))


class WithLoss(nn.Module):
    """Its layers and parameters have the names that they have in the model, so the plan's choices apply."""

    def __init__(self, model: Unwrapped, loss: Loss) -> None:
        super().__init__()
        _torch.add_nameless(self, model.module)
        self.held = loss, model  # as attributes, modules would be its children

    def forward(self, batch: Any) -> Tensor:
        return self.held[0](self.held[1], batch)
