"""The tables of library kernels, how layers find theirs, and how fused tasks are grouped."""

from dataclasses import replace
from importlib import resources
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from layerwise import find_plan
from layerwise.cost_model.cluster.file import load_cluster
from layerwise.cost_model.cluster.presets import presets
from layerwise.cost_model.kernels import library
from layerwise.cost_model.kernels.library import AttentionCall, ConvolutionCall, ProductCall, library_seconds
from layerwise.cost_model.kernels.speeds import REFERENCE, Speeds
from layerwise.cost_model.simulate.constants import SUSTAINED_SLOWDOWN
from layerwise.cost_model.simulate.simulator import Simulator
from layerwise.cost_model.simulate.stragglers import slowest_pace

CALLS = [
    ProductCall("bf16", 1, 8192, 4096, 1024),
    ProductCall("tf32", 1, 8192, 4096, 1024),
    ProductCall("bf16", 8, 1024, 2048, 1024, grouped=True),
    ConvolutionCall("bf16", 2**17, 1, 28, 2, 9, 128, 128, 1, True),
    ConvolutionCall("bf16", 2**17, 1, 28, 2, 9, 128, 128, 128, True),
    ConvolutionCall("bf16", 2**17, 1, 28, 2, 9, 128, 128, 8, True),
    *(AttentionCall("bf16", kernel, 2**17, 1024, 64, 1, True, False) for kernel in library.AttentionKernel.__args__),
]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.empty(1024, 1024))

    def forward(self, *args):
        return self.function(self.weight, *args)


def seconds_of(make, *shapes, cluster="h200:1", last=False, **options):
    """Each layer's forward and backward, in bfloat16."""
    with torch.device("meta"):
        model = make().bfloat16()
        args = tuple(torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    if last:
        model = model.to(memory_format=torch.channels_last)
    plan = find_plan(model, args, cluster=cluster, streams=1, **options)
    return [(layer["forward_seconds"], layer["backward_seconds"]) for layer in plan.layers if layer["forward_seconds"]]


def test_every_table_is_used_and_has_its_calls_figures():
    folder = resources.files("layerwise.cost_model.kernels") / "tables"
    assert {f"{call.table}.csv" for call in CALLS} == {path.name for path in folder.iterdir()}
    for call in CALLS:
        names = (folder / f"{call.table}.csv").read_text().partition("\n")[0].split(",")
        assert names[: -2 * len(call.loads())] == list(library.figures_of(call))


def test_the_table_of_products_gives_its_own_measurements_back():
    text = (resources.files("layerwise.cost_model.kernels") / "tables" / "products.csv").read_text()
    rows = np.loadtxt(text.splitlines()[2::10], delimiter=",")
    small = (row for row in rows if 2 * row[:4].prod() < 0.9 * library.MOST_FLOPS["bf16"] and row[-3:].max() < 100)
    ratios = [library_seconds(ProductCall("bf16", *r[:4], r[6] == 2), REFERENCE) / r[-3:] * 1e6 for r in small]
    assert len(ratios) > 50 and np.nanmedian(np.abs(np.log(ratios))) < 0.04


@pytest.mark.parametrize("name", ["v100", "a100", "h100", "h20", "b200"])
def test_no_kernel_beats_the_data_sheet(name):
    device = presets()[name].device
    for call in CALLS:
        call = call._replace(precision="fp16") if call.precision == "bf16" else call
        rate = device.tf32_flops_per_second if call.precision == "tf32" else device.fp16_flops_per_second
        for seconds, (flops, size_bytes) in zip(library_seconds(call, Speeds.of(device)), call.loads(), strict=True):
            assert seconds > max(flops / rate, size_bytes / device.memory_bytes_per_second)


def test_a_kernel_scales_with_what_bounds_it():
    def slowdown(call, **halved):
        device = presets()["h200"].device
        slower = replace(device, **{name: getattr(device, name) / 2 for name in halved})
        return library_seconds(call, Speeds.of(slower))[0] / library_seconds(call, REFERENCE)[0]

    square, thin = ProductCall("bf16", 1, 8192, 8192, 8192), ProductCall("bf16", 1, 2**18, 128, 128)
    assert slowdown(square, bf16_flops_per_second=True) == pytest.approx(2, rel=0.02)
    assert slowdown(square, memory_bytes_per_second=True) == pytest.approx(1, rel=0.02)
    assert slowdown(thin, memory_bytes_per_second=True) > 1.5 > 1.2 > slowdown(thin, bf16_flops_per_second=True)


def test_a_call_beyond_the_tables_takes_time_in_proportion():
    one, many = (library_seconds(ProductCall("bf16", 1, rows, 8192, 8192), REFERENCE) for rows in (2**14, 2**20))
    assert many == pytest.approx([64 * seconds for seconds in one], rel=0.01)


def in_a_step(call):
    lost = SUSTAINED_SLOWDOWN * call.loads()[0][0] / REFERENCE.flops_per_second[call.precision]
    return [seconds + lost for seconds in library_seconds(call, REFERENCE)]


def test_a_product_costs_the_same_however_it_is_written():
    ways = (lambda w, x: F.linear(x, w)), (lambda w, x: x @ w), (lambda w, x: torch.einsum("abc,dc->abd", x, w))
    forward, *backward = in_a_step(ProductCall("bf16", 1, 4096, 1024, 1024))
    for way in ways:
        assert seconds_of(lambda way=way: Lambda(way), (8, 512, 1024)) == [
            pytest.approx((forward, sum(backward)), 1e-3)
        ]


def test_a_transposed_convolution_is_a_plain_ones_gradient():
    forward, to_input, to_weight = library_seconds(
        ConvolutionCall("bf16", 2**15, 4, 32, 2, 4, 64, 128, 1, True), REFERENCE
    )
    (plain,), (transposed,), (channels_first,) = (
        seconds_of(lambda kind=kind, sizes=sizes: kind(*sizes, 2, 2, bias=False), shape, last=last, fuse=False)
        for kind, sizes, shape, last in (
            (nn.Conv2d, (64, 128), (32, 64, 64, 64), True),
            (nn.ConvTranspose2d, (128, 64), (32, 128, 32, 32), True),
            (nn.Conv2d, (64, 128), (32, 64, 64, 64), False),
        )
    )
    assert channels_first[0] > 1.5 * plain[0]
    assert plain == pytest.approx((forward, to_input + to_weight), 1e-3)
    assert transposed == pytest.approx((to_input, forward + to_weight), 1e-3)


def test_a_shard_is_priced_as_the_call_that_it_is():
    (shard,) = seconds_of(
        lambda: nn.Linear(1024, 4096, bias=False),
        (4096, 1024),
        cluster="h200:4",
        replicas=1,
        strategy="model",
        fragments=1,
    )
    seconds = in_a_step(ProductCall("bf16", 1, 4096, 1024, 1024))[0]
    assert shard[0] == pytest.approx(seconds * slowest_pace(load_cluster("h200:4")), 1e-3)


def test_a_batch_that_adds_to_the_gradients_reads_them_too():
    def step_seconds(accumulate):
        with torch.device("meta"):
            model, x = nn.Linear(2**14, 2**14, bias=False), torch.empty(8, 2**14)
        return find_plan(model, (x,), cluster="h200:1", optimizer="sgd", accumulate=accumulate).step_seconds

    alone, (two, three) = step_seconds(1), map(step_seconds, (2, 3))
    assert three - two == pytest.approx(two - alone, 1e-2)
    with mock.patch.object(Simulator, "optimizer_seconds", return_value=0):
        assert step_seconds(2) - 2 * step_seconds(1) == pytest.approx(2**30 / REFERENCE.bytes_per_second, 2e-2)


def test_results_of_one_input_share_a_kernel_unless_a_product_comes_between():
    def passes(function):
        total = sum(forward for forward, _ in seconds_of(lambda: Lambda(function), (2**17, 1024)))
        return total * REFERENCE.bytes_per_second / 2**28

    def chained(w, x):
        return (y := x * 2), y @ w * x

    product = passes(lambda w, x: x @ w)
    assert passes(lambda w, x: (x * 2, x * 3)) == pytest.approx(3, abs=0.05)
    assert passes(chained) - product == pytest.approx(2 + 3, abs=0.1)
    assert passes(lambda w, x: F.dropout(x)) > passes(lambda w, x: F.gelu(x)) > 1.2 * passes(lambda w, x: x * 2)
