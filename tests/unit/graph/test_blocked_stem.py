import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layerwise.graph.kernels import blocked_stem


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(pairs(7, 15), pairs(1, 7), pairs(1, 4), pairs(0, 3))
def test_blocks_give_the_convolution_and_its_gradients(size, kernel, stride, padding):
    x, weight, bias = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 3, *size), (4, 3, *kernel), 4)
    )
    got, want = (f(x, weight, bias, stride, padding) for f in (blocked_stem.convolve, torch.conv2d))
    seed = torch.randn_like(want)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight, bias), seed) for y in (got, want)))


def test_it_is_used_only_where_it_saves_arithmetic():
    x = torch.empty(1, 3, 9, 9, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    assert blocked_stem.pays(x, torch.empty(8, 3, 7, 7), (2, 2))
    assert not blocked_stem.pays(x, torch.empty(8, 3, 3, 3), (1, 1))
    assert not blocked_stem.pays(x.float(), torch.empty(8, 3, 7, 7), (2, 2))
