"""torch's own samples of its operators and modules, each as a module and its arguments.

Importing torch's test library freezes the backends' flags and seeds the generators, so it takes a pool of its own.
"""

import contextlib
import copy
import functools
import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

DTYPES = (
    torch.float64,
    torch.float32,
    torch.complex128,
    torch.int64,
    torch.bool,
)  # all samples in the first that is supported
# On these, torch itself ends the process, reads memory that it never set, or is told a size that no longer holds.
NO_INFINITIES = {"nn.functional.grid_sample", "grid_sampler_2d", "grid_sampler_3d"}
NEVER_EMPTIED = {
    "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update", "nn.functional.pdist",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu", "_segment_reduce.lengths", "_segment_reduce.offsets",
    "nn.MultiMarginLoss", "nn.functional.multi_margin_loss", "repeat_interleave",
}  # fmt: skip


class Sample(NamedTuple):
    label: str
    module: nn.Module
    tensors: list[Tensor]


class Call(nn.Module):
    """Calls `function` with given tensors in place of the sample's, and returns the tensors of its result."""

    def __init__(self, function, leaves, spec):
        super().__init__()
        self.function, self.rebuild = function, lambda leaves: tree_unflatten(leaves, spec)
        self.leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.weights = nn.ParameterList()  # these follow the given tensors

    def forward(self, *tensors):
        given = dict(zip(self.places, (*tensors, *self.weights), strict=True))
        args, kwargs = self.rebuild([given.get(index, leaf) for index, leaf in enumerate(self.leaves)])
        return [leaf for leaf in tree_flatten(self.function(*args, **kwargs))[0] if isinstance(leaf, Tensor)]


def sample_of(label, function, args, kwargs):
    leaves, spec = tree_flatten((tuple(args), kwargs), is_leaf=lambda item: isinstance(item, torch.Size))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    own = [t.detach().clone().requires_grad_(t.requires_grad) for t in tensors]
    return Sample(label, Call(function, leaves, spec), own)


@functools.cache
def entries():
    from torch.testing._internal import common_methods_invocations, common_modules

    # It would seed the generator inside the call.
    common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    return {op.full_name: op for op in common_methods_invocations.op_db} | {m.name: m for m in common_modules.module_db}


def names():
    return list(entries())


def samples(name, device):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    torch.set_default_dtype(torch.float32)  # as torch's own tests have it
    entry = entries()[name]
    return list((module_samples if hasattr(entry, "module_cls") else operator_samples)(entry, device))


def operator_samples(op, device):
    def in_place(first, *args, **kwargs):
        return op.inplace_variant(first.clone(), *args, **kwargs)

    supported = [dtype for dtype in DTYPES if op.supports_dtype(dtype, device)]
    for dtype in supported[:1] + [dtype for dtype in supported[1:] if dtype in (torch.complex128, torch.int64)]:
        trains = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
        given = list(enumerate(op.sample_inputs(device, dtype, requires_grad=trains, set_seed=False)))
        for index, sample in given if dtype == supported[0] else given[len(given) // 2 :][:1]:
            label, args = f"{index} in {dtype}", (sample.input, *sample.args)
            yield sample_of(label, op.op, args, sample.kwargs)
            if op.inplace_variant is not None and not sample.broadcasts_input and dtype == supported[0]:
                yield sample_of(f"{label}, in place", in_place, args, sample.kwargs)


def module_samples(info, device):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        given = info.module_inputs_func(info, device=device, dtype=torch.float64, requires_grad=True, training=training)
        for index, sample in enumerate(given):
            if (call := sample.forward_input) is not None:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                module.to(device, torch.float64).train(training)
                if info.is_lazy:
                    module(*call.args, **call.kwargs)
                yield sample_of(f"{index}{'' if training else ' in eval mode'}", module, call.args, call.kwargs)


def emptied(sample, draw):
    """The sample with no elements along one dim of its first tensor, and along like dims of the others."""
    first = sample.tensors[0] if sample.tensors else torch.zeros(())
    for dim in draw.sample(range(first.ndim), first.ndim) if first.numel() else ():
        size = first.shape[dim]
        for places in ({dim}, {dim - first.ndim}, range(8)):
            tensors = [
                t.detach()[
                    tuple(slice(0 if n == size and {d, d - t.ndim} & {*places} else n) for d, n in enumerate(t.shape))
                ]
                for t in sample.tensors
            ]
            tensors = [
                t.clone().requires_grad_(old.requires_grad) for t, old in zip(tensors, sample.tensors, strict=True)
            ]
            yield Sample(f"{sample.label} with dim {dim} empty", sample.module, tensors)


def with_infinities(sample, draw):
    """For each of up to three floating-point tensors, the sample with a few of its elements at infinity.

    The others are masks more often than not, so they get -inf.
    """
    floats = [
        i for i, t in enumerate(sample.tensors) if t.is_floating_point() and t.numel() and t.layout == torch.strided
    ]
    for index in sorted(floats[:1] + draw.sample(floats[1:], min(2, len(floats[1:])))):
        old, value = sample.tensors[index], draw.choice([-torch.inf] * (1 + 2 * bool(index)) + [torch.inf])
        flat = old.detach().flatten().clone()
        flat[draw.sample(range(len(flat)), min(draw.randint(1, 3), len(flat)))] = value
        tensors = list(sample.tensors)
        tensors[index] = torch.empty_like(old).copy_(flat.view(old.shape)).requires_grad_(old.requires_grad)
        yield Sample(f"{sample.label} with {value} in tensor {index}", sample.module, tensors)


def is_valid(sample):
    """Whether torch itself takes it. The CPU is asked, since a CUDA kernel's refusal spoils the process."""

    with contextlib.suppress(Exception):
        twin(sample.module).cpu()(*(tensor.to("cpu", copy=True) for tensor in sample.tensors))
        return True
    return False


def valid_and_empty(name, sample, draw):
    possible = name not in NEVER_EMPTIED and all(tensor.layout == torch.strided for tensor in sample.tensors)
    return next(filter(is_valid, emptied(sample, draw)), None) if possible else None


def twin(module):
    """A copy, if calls could change the module or leave gradients in it."""
    return copy.deepcopy(module) if [*module.parameters(), *module.buffers()] else module


def drawn_for(name, sample):
    return random.Random(f"{name} {sample.label}")
