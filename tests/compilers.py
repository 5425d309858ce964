"""Fusion with Inductor, whose C++ takes seconds a region, or with each region's graph run as it was traced."""

import contextlib
import warnings
from unittest import mock

from thinning import soak
from torch import Tensor

from layerwise import _torch
from layerwise.graph.symbolic.sizes import at, settled
from layerwise.runtime.execute import fusion

COMPILERS = ["traced", soak("inductor")]


def as_traced(module, examples, settings, mode):
    symbols = [int(settled(symbol).formula[2:-1]) for symbol in examples if not isinstance(symbol, Tensor)]
    forms = [settled((tuple(t.shape), t.stride(), t.dtype)) for t in examples[len(symbols) :]]

    def run(arguments):
        wanted = at(forms, dict(zip(symbols, arguments, strict=False)))
        assert [(t.shape, t.stride(), t.dtype) for t in arguments[len(symbols) :]] == wanted
        return module.forward(*arguments)

    return run


@contextlib.contextmanager
def fusing_with(compiler):
    """Gives a mock that has a call for each region compiled. There must be one, and none may fail."""
    compile_graph = {"traced": as_traced, "inductor": _torch.compile_graph}[compiler]
    with mock.patch.object(_torch, "compile_graph", side_effect=compile_graph) as compiled, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Compiling failed")
        with mock.patch.object(fusion, "IN_USE", {}):
            yield compiled
    assert compiled.called
