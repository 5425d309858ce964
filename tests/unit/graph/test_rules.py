"""Every built-in rule equals its operator under every legal split, on drawn sizes and settings."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from torch import nn

from layerwise import check_rule
from layerwise.graph.kernels.compact_loss import Surprise

SPATIAL = {1: ["width"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
FLAG = st.booleans()
LINES = ((2,), (3,))  # one axis is enough wherever factors do not interact


def drawn(examples):
    seeded = settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    return lambda test: seeded(given(data=st.data())(test))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def numbers(data, count, low, high):
    return [data.draw(st.integers(low, high)) for _ in range(count)]


def check_if_valid(function, *args, **options):
    try:
        function(*args)
    except (RuntimeError, ValueError):
        assume(False)
    return check_rule(function, *args, **options)


def factors(splits):
    return {factor for split in splits for factor in split}


@drawn(16)
def test_convolution(data):
    count, groups = data.draw(st.sampled_from([1, 1, 2, 3])), data.draw(st.integers(1, 3))
    padding = data.draw(st.sampled_from([numbers(data, count, 0, 4), numbers(data, count, 0, 1), "same", "valid"]))
    module = getattr(nn, f"Conv{count}d")(
        2 * groups, 3 * groups, numbers(data, count, 1, 4), 1 if padding == "same" else numbers(data, count, 1, 3),
        padding, numbers(data, count, 1, 2), groups, data.draw(FLAG),
        data.draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"])), dtype=torch.float64,
    )  # fmt: skip
    check_if_valid(module, normal(2, 2 * groups, *numbers(data, count, 5, 12)), meshes=LINES)


@drawn(14)
def test_transposed_convolution(data):
    count, groups = data.draw(st.sampled_from([1, 1, 2, 3])), data.draw(st.integers(1, 2))
    stride, dilation = numbers(data, count, 1, 3), numbers(data, count, 1, 2)
    extra = [data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
    module = getattr(nn, f"ConvTranspose{count}d")(
        2 * groups, 2 * groups, numbers(data, count, 1, 4), stride, numbers(data, count, 0, 2), extra, groups, True,
        dilation, dtype=torch.float64,
    )  # fmt: skip
    check_if_valid(module, normal(1, 2 * groups, *numbers(data, count, 3, 7)), meshes=LINES)


@pytest.mark.parametrize("kind", ["max", "compact", "avg"])
@drawn(12)
def test_pooling(kind, data):
    count = data.draw(st.integers(1, 3))
    kernel = numbers(data, count, 1, 4)
    options = {"stride": numbers(data, count, 1, 3), "padding": [data.draw(st.integers(0, k // 2)) for k in kernel]}
    options["ceil_mode"] = data.draw(FLAG)
    if kind == "avg":
        options["count_include_pad"] = data.draw(FLAG)
    elif kind == "max":
        options["dilation"] = numbers(data, count, 1, 2)
    pool = getattr(F, f"{'avg' if kind == 'avg' else 'max'}_pool{count}d")
    x = normal(1, 2, *numbers(data, count, 5, 11))
    check_if_valid(lambda x: pool(x, kernel, **options), x, meshes=LINES, compact=kind == "compact")


@drawn(8)
def test_adaptive_pooling(data):
    count, kind = data.draw(st.integers(1, 3)), data.draw(st.sampled_from(["avg", "avg", "max"]))
    pool, size = getattr(F, f"adaptive_{kind}_pool{count}d"), numbers(data, count, 1, 3)
    check_rule(lambda x: pool(x, size), normal(2, 2, *numbers(data, count, 4, 9)), meshes=LINES)


@drawn(12)
def test_padding(data):
    mode = data.draw(st.sampled_from(["constant", "reflect", "replicate", "circular"]))
    amounts, value = numbers(data, 4, -1, 4), 1.5 if mode == "constant" else None
    check_if_valid(lambda x: F.pad(x, amounts, mode, value), normal(1, 2, *numbers(data, 2, 5, 9)), meshes=LINES)


@drawn(25)
def test_interpolation(data):
    count = data.draw(st.integers(1, 3))
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][count - 1]
    mode, sizes = data.draw(st.sampled_from([*smooth, "nearest", "nearest-exact"])), numbers(data, count, 3, 8)
    scales = [data.draw(st.sampled_from([2, 3, 4, 1, 0.5, 1.5, 1.7])) for _ in sizes]
    options = (
        {"scale_factor": scales}
        if data.draw(FLAG)
        else {"size": [int(n * s) for n, s in zip(sizes, scales, strict=True)]}
    )
    options["align_corners"] = data.draw(FLAG) if mode in smooth else None
    check_rule(lambda x: F.interpolate(x, mode=mode, **options), normal(1, 1, *sizes), meshes=LINES)


NORMALISATIONS = {
    "batch": lambda affine: nn.BatchNorm2d(6, affine=affine),
    "batch in eval mode": lambda affine: nn.BatchNorm2d(6, affine=affine).eval(),
    "sync": lambda affine: nn.SyncBatchNorm(6, affine=affine, track_running_stats=affine),
    "group": lambda affine: nn.GroupNorm(3, 6, affine=affine),
    "instance": lambda affine: nn.InstanceNorm2d(6, affine=affine),
    "layer": lambda affine: nn.LayerNorm(5, elementwise_affine=affine),
    "rms": lambda affine: nn.RMSNorm(5, elementwise_affine=affine),
    "softmax": lambda last: nn.Softmax(-1 if last else 1),
    "log_softmax": lambda last: nn.LogSoftmax(-1 if last else 1),
}


@pytest.mark.parametrize("kind", NORMALISATIONS)
@drawn(2)
def test_normalisations_split_along_every_dim(kind, data):
    affine = data.draw(FLAG)
    module = NORMALISATIONS[kind](affine).double()
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    x = normal(2, 6, data.draw(st.integers(3, 5)), 5) + 3
    splits = check_rule(module, x, meshes=LINES if affine else ((2, 2),))
    assert factors(splits) == {"sample", "channel", "height", "width"}


@drawn(10)
def test_cross_entropy(data):
    positions, classes = data.draw(st.sampled_from([(5,), (2, 4), (2, 3, 2)])), data.draw(st.integers(5, 9))
    options = {
        "reduction": data.draw(st.sampled_from(["mean", "sum", "none"])),
        "ignore_index": data.draw(st.sampled_from([-100, 1])),
        "label_smoothing": data.draw(st.sampled_from([0, 0.2])),
    }
    target = torch.randint(classes, positions)
    target.view(-1)[:3] = options["ignore_index"]  # so that a shard may have nothing to count
    weighted = data.draw(FLAG)

    def loss(x, target, weight):
        return F.cross_entropy(x, target, weight.detach() if weighted else None, **options)

    scores = normal(positions[0], classes, *positions[1:]) * 30
    splits = check_rule(loss, scores, target, normal(classes).abs(), meshes=((3,), (2, 2)))
    assert {"sample": 2, "channel": 2} in splits


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_compact_cross_entropy(reduction, weighted):
    def loss(x, target, weight):
        return F.cross_entropy(x, target, weight.detach() if weighted else None, ignore_index=1, reduction=reduction)

    scores, target = normal(6, 7) * 30 + 1e4, torch.tensor([1, 1, 1, 0, 6, 3])
    scores[:, 2] = -torch.inf
    assert {"sample": 2} in check_rule(loss, scores, target, normal(7).abs(), meshes=((2,), (3,)), compact=True)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        Surprise.apply(scores, target - 1, scores.dtype)


@pytest.mark.parametrize("bias", [False, True])
def test_a_padded_vocabulary(bias):
    module, x = nn.Linear(6, 2051, bias=bias).bfloat16(), normal(2, 3, 6).bfloat16()
    assert {"channel", "reduce"} <= factors(check_rule(module, x, meshes=((2,),), compact=True))


@drawn(8)
def test_attention(data):
    heads, shared = data.draw(st.sampled_from([(3, 3), (4, 2), (6, 3), (4, 1)]))
    queries, keys = numbers(data, 2, 4, 6)
    masks = [None, "causal", normal(2, 1, queries, keys), normal(1, heads, 1, keys), normal(queries, keys) < 1]
    mask = masks[data.draw(st.integers(0, 4))]

    def attend(q, k, v, mask):
        options = {"is_causal": True} if isinstance(mask, str) else {"attn_mask": mask}
        return F.scaled_dot_product_attention(q, k, v, **options, enable_gqa=heads != shared)

    operands = normal(2, heads, queries, 4), normal(2, shared, keys, 4), normal(2, shared, keys, 4)
    assert factors(check_rule(attend, *operands, mask, meshes=LINES)) == {"sample", "head", "sequence"}


@drawn(5)
def test_embedding(data):
    rows = data.draw(st.integers(5, 9))
    module = nn.Embedding(rows, 4, data.draw(st.none() | st.integers(0, rows - 1)), dtype=torch.float64)
    assert factors(check_rule(module, torch.randint(rows, (2, 6)))) == {"sample", "sequence", "reduce", "channel"}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@drawn(2)
def test_recurrent(kind, data):
    module = kind(3, 4, 2, batch_first=data.draw(FLAG), bidirectional=data.draw(FLAG), dtype=torch.float64)
    assert {"sample": 3} in check_rule(module, normal(3, 3, 3), meshes=LINES)


@drawn(6)
def test_experts(data):
    ends = torch.tensor([*sorted(numbers(data, 2, 0, 6)), 6], dtype=torch.int32)
    inner, outer = (data.draw(st.sampled_from([5, 7, 48])) for _ in range(2))
    splits = check_rule(lambda x, w: F.grouped_mm(x, w.mT, offs=ends), normal(6, inner), normal(3, outer, inner))
    assert factors(splits) >= {"channel", "reduce"}


def indices(x):
    return (x.detach().abs() * 100).long() % 3


def overwritten(x, y, dim):
    x.narrow(dim, 1, 2).copy_(y.narrow(dim, 0, 2))
    return x


# Each takes two tensors of one shape, with four dims of at least 3, and one of those dims.
OPERATORS = {
    "elementwise": lambda x, y, d: (torch.where(x > 0, x, y[0]) * y[:, :1], x.float(), F.prelu(x, y[0, :, 0, 0])),
    "dropout": lambda x, y, d: (F.dropout(x), F.dropout2d(x)),
    "reshape": lambda x, y, d: (x.flatten(1, 2), x.reshape(-1, 2), x.unsqueeze(d), x[:1].expand(x.shape)),
    "permute": lambda x, y, d: (x.permute(2, 0, 3, 1), x.transpose(d, 1), x.mT, x[0, 0].T, x.movedim(d, 1)),
    "slice": lambda x, y, d: (x[1:], x[:, ::2], x[..., -3:-1], x.narrow(d, -2, 2), x.select(d, 1), x.unbind(d)),
    "split": lambda x, y, d: (x.chunk(2, d), x.split([1, x.shape[d] - 1], d), F.glu(x, 0)),
    "split at": lambda x, y, d: (x.tensor_split([1, 2], d), x.tensor_split([2, 1], d)[::2], x.tensor_split([9], d)[0]),
    "after nothing": lambda x, y, d: torch.cat([torch.tensor([], dtype=x.dtype), x], d),
    "after a wider nothing": lambda x, y, d: torch.cat([torch.tensor([], dtype=x.dtype), x.float()], d),
    "noise": lambda x, y, d: x * torch.rand(4, 1, 1, 1, dtype=x.dtype) + torch.randn(x.shape, dtype=x.dtype),
    "outer": lambda x, y, d: torch.outer(x[0, 0, 0], y[0, 0, 0].repeat_interleave(2)),
    "difference": lambda x, y, d: (x.diff(dim=d), x.diff(2, d, y.narrow(d, 0, 1), y)),
    "histogram": lambda x, y, d: (x.detach().histc(5, -1, 1), x.detach().histc(3), x * y),
    "put": lambda x, y, d: (
        x.index_put((y[:, 0, 0, 0].argsort(),), y), x.index_put((indices(y[0, 0]),), y[0, :, :1], accumulate=True)
    ),
    "weight norm": lambda x, y, d: torch._weight_norm(x, y.sum([k for k in range(4) if k != d % 4], True), d % 4),
    "distances": lambda x, y, d: torch.cdist(x, y[0]),
    "write rows": lambda x, y, d: (
        x.index_copy(d, y.movedim(d, 3)[0, 0, 0].argsort(), y), x.index_add(d, indices(y.movedim(d, 3)[0, 0, 0]), y),
        x.index_fill(d, indices(y[0, 0, 0]), 2),
    ),
    "join": lambda x, y, d: (torch.cat([x, y, x], d), torch.stack([x, y], d)),
    "reorder": lambda x, y, d: (x.flip(d), x.roll(1, d), x.tril(1), x.triu(), x.unfold(d, 2, 1)),
    "write": lambda x, y, d: overwritten(x * 2, y, d),
    "broadcast": lambda x, y, d: torch.broadcast_tensors(x[:1], y[:, :1]),
    "repeat": lambda x, y, d: (x.repeat(2, 1, 2, 1, 1), x.repeat_interleave(2, d)),
    "shuffle": lambda x, y, d: (F.pixel_unshuffle(F.pixel_shuffle(x.transpose(0, 1), 2), 2), F.channel_shuffle(x, 1)),
    "patches": lambda x, y, d: F.fold(F.unfold(x, 2), x.shape[2:], 2),
    "sum": lambda x, y, d: (x.sum(), x.sum(d), x.mean(), x.mean((d, 0) if d % 4 else d, True), (x > 0).sum(d)),
    "reduce": lambda x, y, d: (x.amax(d), x.max(d, True), x.var(d), x.norm(dim=d), x.logsumexp(d), x.argmin(d)),
    "scan": lambda x, y, d: (x.cumsum(d), x.sort(d), x.topk(2, d), F.cosine_similarity(x, y[:1], d)),
    "look up": lambda x, y, d: (x.gather(d, indices(y)), x.index_select(d, indices(y[0, 0, 0]))),
    "one hot": lambda x, y, d: F.one_hot(indices(x), 3),
    "index": lambda x, y, d: (x[:, indices(y[0, 0])], x[indices(y[0, 0]), :, indices(y[0, 0, 0])]),
    "scatter": lambda x, y, d: x.scatter_add(d, indices(y), y),
    "sample": lambda x, y, d: F.grid_sample(x, y[..., :2], align_corners=False),
    "matmul": lambda x, y, d: (x @ y.mT, x @ y[0, 0].T, F.linear(x, y[0, 0], y[0, 0, :, 0]), x @ y[0, 0, 0]),
    "addmm": lambda x, y, d: torch.addmm(x[0, 0, :, 0], x[0, 0], y[0, 0].T),
    "baddbmm": lambda x, y, d: torch.baddbmm(x[0, ..., :1], x[0], y[0].mT),
    "project": lambda x, y, d: torch.addmm(y[0, 0, :, 0], x.flatten(0, 2), y[0, 0].T).view(*x.shape[:3], -1),
    "einsum": lambda x, y, d: (torch.einsum("bhqd,bhkd->bhqk", x, y), torch.einsum("...d,kd", x, y[0, 0])),
    "complex": lambda x, y, d: torch.view_as_real(torch.view_as_complex(torch.stack([x, y], -1)).square()),
    "fourier": lambda x, y, d: (
        torch.fft.fft(x, dim=d).real, torch.fft.irfft2(torch.fft.rfft2(x)), torch.fft.fftn(x, (3, 4)).imag
    ),
    "solve": lambda x, y, d: torch.linalg.solve_triangular(x[:1, :, :3, :3].exp(), y[:, :, :3], upper=True),
    "distance": lambda x, y, d: (F.mse_loss(x, y), F.l1_loss(x, y, reduction="none"), F.huber_loss(x, y, "sum")),
    "likelihood": lambda x, y, d: (F.nll_loss(x, indices(y[:, 0])), F.cross_entropy(x, y.softmax(1))),
}  # fmt: skip


@pytest.mark.parametrize("name", OPERATORS)
@drawn(2)
def test_operators(name, data):
    shape, dim = (4, *numbers(data, 3, 3, 5)), data.draw(st.integers(-4, 3))
    splits = check_rule(lambda x, y: OPERATORS[name](x, y, dim), normal(*shape), normal(*shape), meshes=LINES)
    assert any(3 in split.values() or 2 in split.values() for split in splits)


def test_halos_cross_corners_and_reach_past_a_neighbour():
    model = nn.Sequential(nn.Conv2d(1, 1, 7, padding=3), nn.MaxPool2d(3, 2, 1), nn.ConvTranspose2d(1, 1, 4, 2, 1))
    splits = check_rule(model.double(), normal(1, 1, 8, 8), meshes=((2, 2),))
    assert {"height": 2, "width": 2} in splits and {"height": 4} in splits


def test_a_softmax_shard_may_be_masked_entirely():
    x = normal(2, 6)
    x[:, 3:] = -torch.inf
    assert {"channel": 2} in check_rule(lambda x: x.softmax(1), x)
