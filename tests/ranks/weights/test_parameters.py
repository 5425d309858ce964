"""Split parameters act as whole ones in everything that a training loop does to them."""

import copy
import io
import os

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from stored import Stored, assert_same, loss, network, train
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import swa_utils

from layerwise import LayerwiseError
from layerwise.runtime.optimizers import allow, optimizer_kind, repoint
from layerwise.runtime.split.tensor import SplitTensor, local, whole, wrap_like
from layerwise.runtime.split.whole import full_state_dict, gathered, is_gathered


def pair(variant=1):
    return Stored(network(dist.get_rank()), variant), network()


def gradients(model):
    return [p.grad for p in model.parameters()]


def starts_as_rank_0():
    for variant in (0, 1, 2):
        model, plain = pair(variant)
        assert_same(model.parameters(), plain.parameters())
        assert_same(model.buffers(), plain.buffers())
        assert all(isinstance(p, DTensor) and isinstance(p, nn.Parameter) for p in model.parameters())
        assert model.module[5].weight is model.module[6].weight
        convolution = model.module[0].weight
        assert convolution.is_contiguous(memory_format=torch.channels_last)
        assert local(convolution).is_contiguous(memory_format=torch.channels_last)
        for old, new in model.mapping.items():
            assert old.untyped_storage().nbytes() <= 8
            assert local(new).untyped_storage().nbytes() == local(new).nbytes
            stock = DTensor.from_local(
                local(new), new.device_mesh, new.placements, shape=new.shape, stride=new.stride()
            )
            assert_same([new], [stock.full_tensor()])
        assert sum(local(p).numel() for p in model.parameters()) < sum(p.numel() for p in plain.parameters())


def copies_stay_plain():
    module = network(dist.get_rank())
    before = list(module.parameters())
    assert all(a is b for a, b in zip(Stored(module, None).parameters(), before, strict=True))
    assert_same(before, network().parameters())


def takes_gradients_without_a_copy():
    parameter = pair()[0].module[3].weight
    pointers = []

    class Give(torch.autograd.Function):
        @staticmethod
        def forward(ctx, _):
            return torch.zeros(())

        @staticmethod
        def backward(ctx, _):
            shard = torch.ones_like(local(parameter))
            pointers.append(shard.data_ptr())
            return wrap_like(parameter, shard)

    for _ in range(2):
        Give.apply(parameter).backward()
    assert local(parameter.grad).data_ptr() == pointers[0]
    assert parameter.grad.mean().item() == pytest.approx(2)


def steps_like_plain():
    adam = [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}, {"lr": torch.tensor(0.01)}]
    settings = {
        "SGD": [{}, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {"momentum": 0.9, "dampening": 0.1}],
        "Adam": adam,
        "AdamW": adam,
        "RMSprop": [{}, {"centered": True, "momentum": 0.9, "weight_decay": 0.1}],
    } | {name: [{}] for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")}
    model, plain = pair()
    for name, options in settings.items():
        modes = [{"foreach": False}, {"foreach": True}] + [{"fused": True}] * (
            name in ("SGD", "Adam", "AdamW", "Adagrad")
        )
        for option in (option | mode for option in options for mode in modes):
            if option.get("foreach") and isinstance(option.get("lr"), torch.Tensor):
                continue  # torch refuses this
            for each in (model, plain):
                first, *rest = each.parameters()
                groups = [{"params": [first], "lr": 0.1}, {"params": rest}]
                train(each, getattr(torch.optim, name)(groups, **option), range(3))
            assert_same(model.parameters(), plain.parameters(), f"{name} {option}")


def steps_optimizers_that_need_whole_tensors():
    model, plain = pair()
    for each in (model, plain):
        train(each, torch.optim.Muon([p for p in each.parameters() if p.ndim == 2]), range(2))
    assert_same(model.parameters(), plain.parameters(), "Muon")
    model, plain = Stored(nn.Linear(9, 7)), nn.Linear(9, 7)
    model.module.load_state_dict({name: value.fill_(0.5) for name, value in plain.state_dict().items()})
    for each in (model, plain):

        def closure(each=each):
            each.zero_grad()
            value = loss(each, 0) + sum(p.pow(4).sum() for p in each.parameters())
            value.backward()
            return value

        torch.optim.LBFGS(each.parameters(), 0.1, max_iter=3).step(closure)
    assert_same(model.parameters(), plain.parameters(), "LBFGS")


def steps_without_communication():
    """Only rank 0 steps, so any collective would fail."""
    model, _ = pair()
    if dist.get_rank() == 0:
        for name in ("SGD", "Adam", "AdamW", "RMSprop"):
            for mode in ({"foreach": False}, {"foreach": True}, {} if name == "RMSprop" else {"fused": True}):
                train(model, getattr(torch.optim, name)(model.parameters(), weight_decay=0.1, **mode), range(2))
    assert len(model.ranks.world.agree("the end")) == dist.get_world_size()


def reads_like_plain():
    model, plain = pair()
    reads = [
        torch.sum, torch.mean, torch.max, torch.min, torch.norm, torch.count_nonzero, torch.argmax, torch.median,
        lambda p: p.norm(1), lambda p: p.norm(torch.inf), lambda p: p.norm(0), lambda p: p.norm(-torch.inf),
        lambda p: p.isfinite().all(), lambda p: p.isnan().any(), lambda p: (p > 0).sum(), lambda p: p.sum(-1),
        lambda p: p.flatten()[-1], lambda p: p.flatten().chunk(2)[0] * 2, lambda p: p / p.norm(), lambda p: p.float(),
        lambda p: p[p > 0], lambda p: torch.tensor(p.tolist()), lambda p: torch.tensor(p.abs().max().item()),
        lambda p: torch.tensor(torch.equal(p, p.clone())), lambda p: torch.tensor(p.detach().numpy()),
        lambda p: p.contiguous(), lambda p: torch.stack([p, p]), lambda p: p + torch.ones(2, *p.shape),
    ]  # fmt: skip
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for index, read in enumerate(reads):
                for got, want in list(zip(model.parameters(), plain.parameters(), strict=True))[:6]:
                    assert_same([read(got)], [read(want)], f"read {index}")
    assert type(model.module[3].weight.norm()) is torch.Tensor
    assert f"{model.module.gain.exp():.3f}" == f"{plain.gain.exp():.3f}"


def writes_like_plain(variant=1):
    model, plain = pair(variant)
    for each in (model.module, plain):
        weight = each[3].weight
        weight.data[9] = 3
        weight.data.t()[2].mul_(2)
        weight.data.view(-1)[::3] += 1
        weight.data = weight.data * 0.5
        weight.data.clamp_(-1, 1)
        weight.data[weight.data > 0.9] = 0
        with torch.no_grad():
            weight.mul_(torch.arange(28))
    assert_same(model.parameters(), plain.parameters())
    torch.manual_seed(dist.get_rank())
    for parameter in model.parameters():
        drawn = whole(nn.init.normal_(parameter))
        assert len(drawn.unique()) == drawn.numel()
        model.ranks.world.same("a draw", drawn.tolist())


def penalises_like_ddp():
    penalties = [
        lambda p: p.square().sum(), lambda p: p.abs().mean(), lambda p: p.norm(), lambda p: p.sum(),
        lambda p: (p - torch.ones(p.shape)).pow(2).sum(), lambda p: (p.flatten() @ p.flatten()).sqrt(),
        lambda p: (p / p.norm()).max(), lambda p: getattr(p, "full_tensor", p.clone)().sin().sum(),
    ]  # fmt: skip
    model, plain = pair()
    mean_weight = (dist.get_world_size() + 1) / 2
    for index, penalty in enumerate(penalties):
        for own_weight in (mean_weight, dist.get_rank() + 1):
            for each, weight in ((model, own_weight), (plain, mean_weight)):
                each.zero_grad()
                (loss(each, 0) + weight * sum(map(penalty, each.parameters()))).backward()
            assert all(type(gradient) is SplitTensor for gradient in gradients(model))
            assert_same(gradients(model), gradients(plain), f"penalty {index}")


def clips_like_plain():
    model, plain = pair()
    for foreach in (False, True):
        for order in (1, 2, torch.inf):
            norms = []
            for each in (model, plain):
                loss(each, 0).backward()
                norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.5, order, foreach=foreach))
                nn.utils.clip_grad_value_(each.parameters(), 0.01, foreach=foreach)
            assert_same([norms[0], *gradients(model)], [norms[1], *gradients(plain)])


def skips_a_step_together():
    for fused in (False, True):
        model, plain = Stored(network().float()), network().float()
        for each in (model, plain):
            scaler, optimizer = torch.amp.GradScaler("cpu", 4.0), torch.optim.AdamW(each.parameters(), fused=fused)
            for step in range(3):
                optimizer.zero_grad()
                scaler.scale(loss(each, step).float()).backward()
                if step == 1 and (each is plain or dist.get_rank() == 1):
                    local(gradients(each)[1]).fill_(torch.inf)
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 2
        assert_same(model.parameters(), plain.parameters())


def copies_and_averages():
    model, plain = pair()
    twin = copy.deepcopy(model.module)
    for options in ({}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}, {"avg_fn": swa_utils.get_ema_avg_fn()}):
        averages = []
        for each in (model.module, plain):
            averages.append(swa_utils.AveragedModel(each, **options))
            for step in range(3):
                train(each, torch.optim.SGD(each.parameters(), 0.1), [step])
                averages[-1].update_parameters(each)
        assert_same(averages[0].parameters(), averages[1].parameters())
    assert_same(twin.parameters(), network().parameters())
    assert twin[5].weight is twin[6].weight
    twin.zero_grad()
    assert_same(twin.to("cpu").float().parameters(), network().float().parameters())
    twin[3].weight.sum().backward()
    assert type(twin[3].weight.grad) is SplitTensor


def repoints_an_optimizer():
    module, plain = network(), network()
    optimizers = [torch.optim.AdamW(each.parameters(), fused=True) for each in (module, plain)]
    stale = torch.optim.SGD(module.parameters())
    for each, optimizer in zip((module, plain), optimizers, strict=True):
        train(each, optimizer, range(2))
    model = Stored(module)
    repoint(optimizers[0], model.mapping)
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        optimizer.load_state_dict(optimizer.state_dict())
        train(each, optimizer, range(2, 4))
    assert_same(model.parameters(), plain.parameters())
    with pytest.raises(LayerwiseError, match="optimizer="):
        stale.step()


def refuses_with_the_remedy():
    class Sign(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= parameter.grad.sign()

    model, plain = pair()
    with pytest.raises(LayerwiseError, match="Sign has not been checked"):
        train(model, Sign(model.parameters(), {}), [0])
    for each in (model, plain):
        train(each, allow(Sign)(each.parameters(), {}), [0])
    assert_same(model.parameters(), plain.parameters())
    with pytest.raises(LayerwiseError, match="full_state_dict"):
        torch.save(model.state_dict(), io.BytesIO())
    with pytest.raises(LayerwiseError, match="full_state_dict"):
        safetensors.torch.save_file({"weight": model.module[3].weight.detach()}, os.devnull)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), pytest.raises(LayerwiseError, match=r"layerwise\.gathered"):
            model.module[3](torch.ones(2, 28))
    with pytest.raises(LayerwiseError, match="already averages"):
        dist.all_reduce(model.module[3].weight.grad)
    with pytest.raises(LayerwiseError, match="already split"):
        Stored(model.module)
    with pytest.raises(LayerwiseError, match=r"differ in the model: \['bias'\].*\(7,\).*rank 0.*\(8,\)"):
        Stored(nn.Linear(5, 8 if dist.get_rank() else 7))
    with pytest.raises(LayerwiseError, match=r"out of step.*gathered"):
        model.module[3].weight.norm() if dist.get_rank() == 0 else full_state_dict(model)


def gives_and_takes_whole_state():
    model, _ = pair()
    plain = network(5)
    model.load_state_dict({f"module.{name}": value for name, value in plain.state_dict().items()})
    state = full_state_dict(model)
    assert list(state) == ([] if dist.get_rank() else list(plain.state_dict()))
    if state:
        assert_same(state.values(), plain.state_dict().values())
        assert state["5.weight"] is state["6.weight"]
    x = torch.randn(2, 3, 4, 4)
    want = plain(x)
    with gathered(model) as module:
        assert is_gathered(module)
        if dist.get_rank() == 0:
            assert_same([module(x)], [want])
            module[3].weight.data.zero_()
    plain[3].weight.data.zero_()
    model.ranks.world.same("the statistics", model.module[1].running_mean.tolist())
    assert_same(model.parameters(), plain.parameters())
    with pytest.raises(LayerwiseError if dist.get_rank() else ZeroDivisionError), gathered(model):
        _ = 1 / dist.get_rank()
    assert type(model.module[3].weight) is SplitTensor
    assert not is_gathered(model.module)


def assigns_data_like_plain():
    model, plain = pair()
    seen = []
    for each in (model.module, plain):
        weight, teacher = each[3].weight, nn.Linear(28, 10).weight
        kept, row, average = weight.data, weight.detach()[0], weight.data * 0.5
        weight.data = average
        weight.data.add_(1)
        weight.data = kept
        teacher.data = torch.ones(10, 28) + 0.1 * weight.data
        blend = teacher.data.clone()
        teacher.data = weight.data * 2
        flat = torch.arange(700.0)
        nn.utils.vector_to_parameters(flat, [each[5].weight, each[5].bias])
        flat.neg_()
        full_state_dict(model)
        train(each[5], torch.optim.SGD(each[5].parameters(), 0.1), [0])
        seen.append([row, average, blend, teacher.data, flat.clone()])
        assert type(teacher.data) is torch.Tensor
    full_state_dict(model)
    assert_same([*seen[0], *model.parameters()], [*seen[1], *plain.parameters()])


def computes_with_a_ranks_own_operand():
    model, plain = pair()
    weights, own = (model.module[3].weight, plain[3].weight), torch.full((28,), 1.0 + dist.get_rank())
    with torch.no_grad():
        assert_same([(weights[0] * own).sum()], [(weights[1] * own).sum()])
    (weights[0] * (1 + dist.get_rank())).sum().backward()
    assert_same([weights[0].grad], [torch.full((10, 28), (dist.get_world_size() + 1) / 2)])


def refuses_what_one_rank_did_alone():
    rank, model = dist.get_rank(), pair()[0]
    weight, bias = model.module[3].weight, model.module[3].bias
    average = copy.deepcopy(weight)
    deeds = {
        "ran different operators": [lambda: rank == 0 and average.data.lerp_(weight.data, 0.5)],
        "put different values": [
            lambda: weight.data.copy_(torch.randn(10, 28, generator=torch.Generator().manual_seed(rank))),
            lambda: bias.data.add_(rank),
            lambda: weight.data[0].mul_(2 + rank),
            lambda: setattr(bias, "data", torch.full((10,), rank + 0.0)),
            lambda: torch._foreach_mul_([weight.data], torch.tensor(1.0 + rank)),
        ],
    }
    for cause, each in deeds.items():
        for deed in each:
            deed()
            with pytest.raises(LayerwiseError, match=rf"Ranks 0 and 1 {cause}.*gathered"):
                full_state_dict(model)
    model = pair()[0]
    model.module[3].weight.data.mul_(torch.tensor(1 + rank * 1e-9))  # as by rounding
    if rank == 0:
        copy.deepcopy(model.module).float()
    full_state_dict(model)


CASES = [
    assigns_data_like_plain, computes_with_a_ranks_own_operand, refuses_what_one_rank_did_alone,
    starts_as_rank_0, copies_stay_plain, takes_gradients_without_a_copy, steps_like_plain,
    steps_optimizers_that_need_whole_tensors, steps_without_communication, reads_like_plain, writes_like_plain,
    penalises_like_ddp, clips_like_plain, skips_a_step_together, copies_and_averages, repoints_an_optimizer,
    refuses_with_the_remedy, gives_and_takes_whole_state,
]  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_on_two_axes(ranks, case):
    ranks(4).run(case)


@pytest.mark.parametrize("case", [starts_as_rank_0, clips_like_plain, gives_and_takes_whole_state])
def test_on_three_ranks(ranks, case):
    ranks(3).run(case)


@pytest.mark.parametrize("variant", [0, 2])
def test_writes_reach_copies_and_column_shards(ranks, variant):
    ranks(4).run(writes_like_plain, variant)


def test_optimizer_kind_counts_state_tensors():
    weights = [nn.Parameter(torch.ones(1))]
    optim = torch.optim
    optimizers = optim.SGD(weights), optim.SGD(weights, 0.1, 0.9), optim.RMSprop(weights), optim.Adam(weights)
    assert [optimizer_kind(each) for each in optimizers] == ["sgd", "momentum", "momentum", "adamw"]


def stock_dtensors_still_work():
    weight = pair()[0].module[3].weight
    stock = DTensor.from_local(local(weight), weight.device_mesh, weight.placements, shape=weight.shape, stride=(28, 1))
    assert type(stock * 2) is DTensor
    assert_same([weight * 2], [(stock * 2).full_tensor()])


def test_stock_dtensors_still_work(ranks):
    ranks(4).run(stock_dtensors_still_work)
