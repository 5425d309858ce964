"""Fusion with Inductor, whose C++ takes seconds a region, or with each region's graph run as it was traced."""

import contextlib
import warnings
from unittest import mock

from thinning import soak

from layerwise import _torch
from layerwise.runtime.execute import fusion

COMPILERS = ["traced", soak("inductor")]


def as_traced(module, examples, settings):
    def run(tensors):
        assert [(t.shape, t.stride(), t.dtype) for t in tensors] == [(t.shape, t.stride(), t.dtype) for t in examples]
        return module.forward(*tensors)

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
