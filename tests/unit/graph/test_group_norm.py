"""The stand-in for group normalisation, against torch's own."""

import copy
from unittest import mock

import pytest
import torch
from compilers import fusing_with
from same_as_ddp import assert_same_gradients, loss_of, wrap
from torch import nn

from layerwise.graph.kernels.group_norm import GroupNorm


@pytest.mark.parametrize("affine", [True, False])
def test_group_norm_keeps_the_channels_last_and_the_result(affine):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3), nn.GroupNorm(2, 6, affine=affine), nn.SiLU(), nn.Conv2d(6, 2, 1)
    plain = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
    for parameter in plain[1].parameters():
        nn.init.normal_(parameter)
    images = [(100 + torch.randn(2, 3, n, 7).double()).to(memory_format=torch.channels_last) for n in (6, 8, 9, 5)]
    with fusing_with("traced"), mock.patch.object(GroupNorm, "backward", wraps=GroupNorm.backward) as backward:
        model = wrap(copy.deepcopy(plain), images[0], fuse=True)
        for x in images:
            outputs = model(x), plain(x)
            torch.testing.assert_close(*outputs)
            for output in outputs:
                loss_of(output).backward()
    assert backward.called
    assert_same_gradients(model, plain)
