"""One checkpoint holds several models and optimizers."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from full_disk import room_for
from stored import assert_same
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from layerwise import LayerwiseError, load, parallelize, save
from layerwise.runtime.split.tensor import whole


class Gan:
    """A pair with three optimizers, an average, and a plain module that all ranks hold alike."""

    def __init__(self, strategy, seed):
        torch.manual_seed(seed)
        options = {"cluster": f"cpu:{dist.get_world_size()}", "strategy": strategy}
        maker, critic = (
            parallelize(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)), (torch.zeros(4, 6),), **options)
            for _ in range(2)
        )
        average = AveragedModel(maker, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        self.models = {"maker": maker, "critic": critic, "average": average, "plain": nn.Linear(2, 2)}
        matrices, others = ([p for p in maker.parameters() if p.ndim == dims] for dims in (2, 1))
        self.optimizers = [torch.optim.Muon(matrices), *map(torch.optim.AdamW, (others, critic.parameters()))]

    def train(self, steps):
        for step in steps:
            batch = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
            self.models["critic"](self.models["maker"](batch)).square().mean().backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.models["average"].update_parameters(self.models["maker"])

    def tensors(self):
        return [whole(tensor) for model in self.models.values() for tensor in model.state_dict().values()]


def resume_a_gan(folder):
    first, second = Gan("model", 0), Gan("sharded", 1)
    first.train(range(2))
    save(folder, first.models, first.optimizers, extra=2)

    fresh = Gan("sharded", 1).tensors()
    for models, optimizers, message in [
        (second.models["maker"], None, r"holds the models \['maker', 'critic', 'average', 'plain'\]"),
        ({"marker": second.models["maker"]}, None, r"got \['marker'\]"),
        (second.models, second.optimizers[:2], "holds the optimizers"),
        (second.models, [second.optimizers[i] for i in (0, 2, 1)], r"optimizer\[1\]'s group 0 has model\[1\]"),
        (second.models, [*second.optimizers, {}], "got a dict as its optimizer"),
    ]:
        with pytest.raises(LayerwiseError, match=message):
            load(folder, models, optimizers)
        assert_same(second.tensors(), fresh)

    load(folder, {"critic": second.models["critic"]}, {"2": second.optimizers[2]})
    assert_same(second.models["critic"].parameters(), map(whole, first.models["critic"].parameters()))
    assert load(folder, dict(reversed(second.models.items())), second.optimizers) == 2
    for gan in (first, second):
        gan.train(range(2, 4))
    assert_same(second.tensors(), first.tensors())

    before = sorted(folder.rglob("*"))
    full = room_for(3000) if dist.get_rank() == 1 else contextlib.nullcontext()
    with pytest.raises(LayerwiseError, match="on rank 1: the disk is full"), full:
        save(folder, first.models, first.optimizers, extra=4)
    assert load(folder, second.models) == 2 and sorted(folder.rglob("*")) == before


def test_a_gan_with_an_average_resumes_under_another_plan(ranks, tmp_path):
    ranks(2).run(resume_a_gan, tmp_path)
