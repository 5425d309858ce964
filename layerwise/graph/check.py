"""Checks operator rules numerically, in one process: every legal split, shard by shard, against the whole."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.graph import operators
from layerwise.graph.capture import capture
from layerwise.graph.factors import Operand
from layerwise.graph.ir import Autograd, Graph, Layer, Value
from layerwise.graph.layout import Layout
from layerwise.graph.local import Placed
from layerwise.graph.splits import all_splits, degrees
from layerwise.graph.two_pass import expand
from layerwise.mesh import Mesh

MESHES = ((2,), (3,), (2, 2))
Tensors = dict[Value, Tensor]  # whole, with the replicas on a first dim


class AsModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def check_rule(
    function: Callable[..., Any], *args: Any, meshes: Sequence[Sequence[int]] = MESHES, compact: bool = False
) -> list[dict[str, int]]:
    """Checks the rule of every operator that `function(*args)` calls, and returns the splits that it tried.

    `function` may be a module. Outputs and gradients are compared, for one replica and for two. Pass float64 for
    the sharpest check. `meshes` lists the axis sizes to try, and `compact` sets `shard.compact`.
    """
    module = function if isinstance(function, nn.Module) else AsModule(function)
    inputs = operators.tensors_in(args)
    if not any(tensor.requires_grad for tensor in inputs):
        inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    given = iter(inputs)
    (args,) = operators.substitute({"args": args}, Tensor, lambda _: next(given)).values()
    state = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    tensors = [*inputs, *state.values()]
    graph = capture(module, args, {}, tensors[0].device if tensors else torch.device("cpu"), compact=compact)
    if missing := sorted({layer.op_name for layer in graph.layers if not layer.has_rule and not layer.shared}):
        raise LayerwiseError(f"No rule covers this call of {', '.join(missing)}. Register one with layerwise.rule.")
    known = dict(zip(graph.inputs, inputs, strict=False)) | {v: state[v.name] for v in graph.parameters + graph.buffers}
    tried: list[dict[str, int]] = []
    with torch.random.fork_rng([graph.device] if graph.device.type == "cuda" else []), torch.enable_grad():
        for layer in (*graph.constants, *graph.layers):
            operands = [example(value, known) for value in layer.operands]
            known.update(zip(layer.results, whole(layer, operands), strict=True))
            if not layer.shared:
                tried += [split for split in check_layer(graph, layer, operands, meshes) if split]
    return [dict(split) for split in dict.fromkeys(tuple(sorted(split.items())) for split in tried)]


def example(value: Value, known: Tensors) -> Tensor:
    return (known[value.stored] if value.data is None else value.data).detach().to(value.dtype)


def whole(layer: Layer, operands: Sequence[Tensor]) -> list[Tensor]:
    """The operator itself, with no help from its rule."""
    arguments = operators.substitute(layer.arguments, Operand, lambda operand: operands[operand.index])
    device = operands[0].device.type if operands else "cpu"
    with torch.autocast(device, layer.autocast, enabled=layer.autocast is not None):
        return operators.invoke(layer.op, arguments, layer.writes)


class Trial(NamedTuple):
    """A layer under one split, beside the whole operator. Both lists hold the results, then the gradients."""

    step: Placed
    operands: list[Tensor]  # with the replicas on a first dim
    found: list[Tensor]
    expected: list[Tensor]

    @property
    def names(self) -> list[str]:
        layer = self.step.layer
        gradients = (f"the gradient of operand {index}" for index in layer.autograd.trained)
        return [*(f"result {index}" for index in range(len(layer.results))), *gradients]


def where(step: Placed) -> str:
    layer = step.layer
    return (
        f"{layer.op_name} (layer '{layer.name}') split as {degrees(step.split, step.mesh)}, {step.replicas} replica(s)"
    )


def check_layer(
    graph: Graph, layer: Layer, examples: list[Tensor], meshes: Sequence[Sequence[int]]
) -> Iterator[dict[str, int]]:
    for trial in trials(graph, layer, examples, meshes):
        for name, got, want in zip(trial.names, trial.found, trial.expected, strict=True) if not layer.random else ():
            if not agree(got, want):
                raise LayerwiseError(f"The rule is wrong for {where(trial.step)}: {name} differs. Correct the rule.")
        if trial.step.replicas == 1:
            yield degrees(trial.step.split, trial.step.mesh)


def trials(
    graph: Graph, layer: Layer, examples: list[Tensor], meshes: Sequence[Sequence[int]], counts: Sequence[int] = (1, 2)
) -> Iterator[Trial]:
    """One replica runs unsplit and on every mesh. Two run on the first mesh, with operands at awkward strides."""
    # Operands that are one tensor may still be cut differently, and each has a gradient of its own.
    layer = replace(layer, operands=[replace(value) for value in layer.operands])
    together = layer.rule.two_pass is not None and layer.rule.two_pass.across_replicas
    observed: dict[object, Autograd] = {}
    for replicas in (1,) if together else counts:
        stacks = [replicate(t, 1 if v.shared else replicas) for v, t in zip(layer.operands, examples, strict=True)]
        if replicas > 1 and not takes(layer, [stack[-1] for stack in stacks]):
            stacks = [torch.stack([stack[0]] * len(stack)) for stack in stacks]
        leaves = [stacks[index].requires_grad_() for index in layer.autograd.trained]
        rows = [whole(layer, [stack[replica % len(stack)] for stack in stacks]) for replica in range(replicas)]
        expected = [torch.stack(column) for column in zip(*rows, strict=True)]
        seeds = {index: torch.randn_like(expected[index]) for index in layer.autograd.outputs}
        expected += gradients(expected, seeds, leaves)
        for mesh in (Mesh(tuple(sizes)) for sizes in (((), *meshes) if replicas == 1 else meshes[:1])):
            for split in all_splits(layer, mesh, replicas):
                step = Placed(layer, split, mesh, replicas)
                values = dict(zip(layer.operands, map(scattered, stacks) if replicas > 1 else stacks, strict=True))
                try:
                    for part in expand(step, graph.device, observed):
                        run_shards(part, values, graph)
                    found = [values[value] for value in layer.results]
                    found += gradients(found, seeds, leaves)
                except (RuntimeError, IndexError, ValueError, LayerwiseError) as error:
                    raise LayerwiseError(f"The rule fails for {where(step)}: {error}. Correct the rule.") from error
                yield Trial(step, stacks, found, expected)


def takes(layer: Layer, operands: Sequence[Tensor]) -> bool:
    try:
        whole(layer, operands)
    except RuntimeError:  # such as a matrix that is no longer positive definite
        return False
    return True


def scattered(stack: Tensor) -> Tensor:
    """The same numbers with the dims reversed in memory, gaps between them, and an odd offset."""
    backwards = [0, *range(stack.ndim - 1, 0, -1)]
    return torch.stack([stack.permute(backwards)] * 2, -1)[..., 1].permute(backwards)


def replicate(tensor: Tensor, count: int) -> Tensor:
    """Another replica gets the same real numbers in another order, so that they stay in the operator's domain."""
    other = tensor.flatten().roll(1).view(tensor.shape) if tensor.is_floating_point() else tensor
    return torch.stack([tensor, other][:count])


def gradients(results: list[Tensor], seeds: dict[int, Tensor], leaves: list[Tensor]) -> list[Tensor]:
    used = [index for index in seeds if results[index].requires_grad]
    if not used or not leaves:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, weights = [results[index] for index in used], [seeds[index] for index in used]
    return list(torch.autograd.grad(outputs, leaves, weights, materialize_grads=True))


def region(layout: Layout, mesh: Mesh, rank: int) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in layout.box(mesh, rank))


def run_shards(step: Placed, values: Tensors, graph: Graph) -> None:
    """Adds the results to `values`. A tensor is the sum of its ranks' boxes, copies left out."""
    layer, mesh = step.layer, step.mesh
    totals = [torch.zeros(step.replicas, *v.shape, dtype=v.dtype, device=graph.device) for v in layer.results]
    for rank in range(mesh.ranks):
        boxes = zip(layer.operands, step.operands, strict=True)
        operands = [values[v][region(layout, mesh, rank)].reshape(layout.shape(mesh, rank)) for v, layout in boxes]
        results = step.function(rank, graph.device, graph.compact)(operands)
        for total, layout, result in zip(totals, step.results, results, strict=True):
            if (result.shape, result.dtype) != (wanted := (layout.shape(mesh, rank), total.dtype)):
                raise LayerwiseError(f"a shard gives {(tuple(result.shape), result.dtype)} in place of {wanted}")
            if mesh.index(rank, layout.copy_axes(mesh)) == 0:
                part = total[region(layout, mesh, rank)]
                (part.add_ if mesh.index(rank, layout.partial) else part.copy_)(result.reshape(part.shape))
    values.update(zip(layer.results, totals, strict=True))


def agree(got: Tensor, want: Tensor) -> bool:
    if not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    tolerance = torch.finfo(want.dtype).eps ** 0.6
    scale = float(want.detach().abs().nan_to_num(0, 0, 0).max()) if want.numel() else 0
    return torch.allclose(got, want, rtol=0, atol=tolerance * max(scale, 1e-3), equal_nan=True)
