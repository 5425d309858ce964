"""Runs a sample of an operator through the planner and real ranks, beside torch itself."""

import copy
import random
import warnings
from collections import Counter

import torch
import torch.distributed as dist
import torch_samples
from operator_sweep import LARGE, by_torch, compare, is_repeatable, seeds_for
from torch import nn

import layerwise
from layerwise.errors import CaptureError
from layerwise.graph.capture import capture
from layerwise.runtime.split.tensor import whole


def with_weights(sample):
    """The trained tensors at the end of an operator's arguments become parameters, so that plans store them."""
    tensors, module, weights = list(sample.tensors), copy.deepcopy(sample.module), []
    while len(tensors) > 1 and tensors[-1].requires_grad and tensors[-1].layout == torch.strided:
        weights.insert(0, nn.Parameter(tensors.pop().detach().clone()))
    module.weights.extend(weights)
    return torch_samples.Sample(sample.label, module, tensors)


def by_plan(sample, device, seed):
    """As `by_torch`. Every replica has the same batch, so the mean of their gradients is each one's."""
    module, ranks = torch_samples.twin(sample.module), dist.get_world_size()
    tensors = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in sample.tensors]
    options = {"strategy": f"random:{seed}", "replicas": (1, ranks)[seed % 2], "fuse": False}
    model = layerwise.parallelize(module, tensors, cluster=f"{'cpu' if device == 'cpu' else 'h100'}:{ranks}", **options)
    outputs = model(*tensors)
    if seeds := {index: seed for index, seed in seeds_for(outputs).items() if outputs[index].requires_grad}:
        torch.autograd.backward([outputs[index] for index in seeds], list(seeds.values()))
    leaves = [leaf for leaf in (*tensors, *module.parameters()) if leaf.requires_grad]
    gradients = [whole(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad) for leaf in leaves]
    return outputs, [*tensors, *module.buffers()], gradients


def sweep_on_ranks(name, device="cpu"):
    """One of the operator's larger samples, as given and emptied. Returns the counts."""
    counts, draw = Counter(), random.Random(name)
    with warnings.catch_warnings(action="ignore"):
        sizes = [(sum(t.numel() for t in each.tensors), each) for each in torch_samples.samples(name, device)]
        samples = [each for size, each in sorted(sizes, key=lambda pair: pair[0]) if size <= LARGE]
        for sample in draw.sample(samples[len(samples) // 2 :], min(len(samples), 1)):
            for case in filter(None, (sample, torch_samples.valid_and_empty(name, sample, draw))):
                counts[run(name, with_weights(case), device, draw.randrange(1000))] += 1
    return counts


def run(name, sample, device, seed):
    if (expected := by_torch(sample)) is None:
        return "refused by torch"
    try:
        graph = capture(sample.module, sample.tensors, {}, torch.empty(0, device=device).device)
    except CaptureError:
        return "declined by capture"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", layerwise.FallbackWarning)
            found = by_plan(sample, device, seed)
        compare(found, expected, is_repeatable(name, graph))
    except Exception as error:
        error.add_note(f"{name}, sample {sample.label}, {[tuple(t.shape) for t in sample.tensors]}, seed {seed}")
        raise
    return "equal on ranks"
