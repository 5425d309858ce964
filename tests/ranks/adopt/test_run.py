"""`layerwise run` on scripts that know nothing of layerwise."""

import contextlib
import io
import runpy
import sys
from unittest import mock

import pytest
import torch
from commands import layerwise, refusal
from ways_in import as_launched, with_trainer

GAN = """
import copy, sys
import torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel as DDP

rank, last = dist.get_rank(), sys.argv[2]
torch.manual_seed(rank)
maker = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 6))
judge = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
optimizers = [torch.optim.RMSprop(each.parameters(), 0.01) for each in (maker, judge)]
if sys.argv[1] == "--resume":
    for each, state in zip([maker, judge, *optimizers], torch.load(last)):
        each.load_state_dict(state)
maker, judge = DDP(maker, find_unused_parameters=True), DDP(torch.compile(judge, backend="eager"))
assert isinstance(maker, torch.nn.parallel.DistributedDataParallel)
average, scaler = copy.deepcopy(maker.module).eval(), torch.amp.GradScaler("cpu")
for _ in range(3):
    with torch.no_grad():
        fake = maker(torch.randn(5, 4))
    losses = [lambda: (judge(fake) - judge(torch.randn(5, 6))).mean(), lambda: -judge(maker(torch.randn(5, 4))).mean()]
    for optimizer, loss in zip(optimizers[::-1], losses):
        optimizer.zero_grad()
        scaler.scale(loss := loss()).backward()
        scaler.step(optimizer)
        print(loss.item())
    scaler.update()
    with torch.no_grad():
        for shadow, parameter in zip(average.parameters(), maker.parameters()):
            shadow.lerp_(parameter, 0.5)
        if rank == 0:
            print(average(torch.ones(1, 4)).norm().item(), maker.module.eval()(torch.ones(1, 4)).norm().item())
        maker.train()
if rank == 0:
    torch.save([each.state_dict() for each in (maker.module, judge.module._orig_mod, *optimizers)], last)
dist.barrier()
"""


def both_ways(script, folder):
    for mode in ("--fresh", "--resume"):
        torch.set_default_dtype(torch.float32)
        with mock.patch("sys.argv", ["", mode, f"{folder}/ddp.pt"]), contextlib.redirect_stdout(io.StringIO()) as out:
            runpy.run_path(str(script), run_name="__main__")
        ours = layerwise("run", "--cluster", "cpu:2", script, mode, folder / "ours.pt")
        wanted = [float(word) for word in out.getvalue().split()]
        assert len(wanted) >= 6 and [float(word) for word in ours.out.split()] == pytest.approx(wanted, abs=1e-4)
        assert ours.status == 0 and "never wrapped" not in ours.err
    return ours.err


def test_two_models_with_a_scaler_and_an_average_save_and_resume_as_under_ddp(ranks, tmp_path):
    (tmp_path / "gan.py").write_text(GAN)
    first, second = ranks(2).run(both_ways, tmp_path / "gan.py", tmp_path)
    assert first.count("Plan for") == 2 and not second


def test_a_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "beside_the_script.py").write_text("NAME = 'found'")
    script, stock, argv = tmp_path / "script.py", torch.nn.parallel.DistributedDataParallel, sys.argv
    script.write_text("import sys, beside_the_script as b\nprint(__name__, b.NAME, *sys.argv[1:])\nsys.exit(0)")
    outcome = layerwise("run", script, "--help", "--strategy", "mine", "-x")
    assert outcome.out == "__main__ found --help --strategy mine -x\n" and "never wrapped a model" in outcome.err
    assert torch.nn.parallel.DistributedDataParallel is stock and sys.argv is argv
    script.write_text("raise SystemExit(7)")
    assert (outcome := layerwise("run", script)).status == 7 and not outcome.err
    script.write_text("raise EOFError('Ran out of input')")
    assert (outcome := layerwise("run", script)).status == 1 and "Ran out of input" in outcome.err
    assert "Unknown strategy" in refusal("run", "--strategy", "dta", script)
    assert "There is no script" in refusal("run", tmp_path / "absent.py")


ZERO = """
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4), static_graph=False, gradient_as_bucket_view=True)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)

def steps(count):
    for _ in range(count):
        optimizer.zero_grad()
        (loss := model(torch.randn(3, 4)).square().mean()).backward()
        optimizer.step()
        print(loss.item())

steps(3)
with Join([model, optimizer]):
    steps(1 + dist.get_rank())
steps(2)
"""


def test_a_sharded_optimizer_joins_as_under_ddp(ranks, tmp_path):
    (tmp_path / "zero.py").write_text(ZERO)
    assert ranks(2).run(both_ways, tmp_path / "zero.py", tmp_path)[0].count("Plan for") == 1


STOCK = """
import pathlib, sys, ways_in
name, folder = sys.argv[1], pathlib.Path(sys.argv[2])
print("\\n", *ways_in.as_launched(getattr(ways_in, name), folder, [None] if name == "with_lightning" else None))
"""


def under_run(script, name, folder):
    return layerwise("run", "--cluster", "cpu:2", script, name, folder)


@pytest.mark.soak
def test_stock_trainers_run_or_name_their_integration(ranks, tmp_path):
    (script := tmp_path / "stock.py").write_text(STOCK)
    wanted = ranks(2).run(as_launched, with_trainer, tmp_path / "stock", None)[0]
    got = ranks(2).run(under_run, script, "with_trainer", tmp_path / "ours")[0]
    assert [float(word) for word in got.out.splitlines()[-1].split()] == pytest.approx(wanted, 1e-3)
    assert got.err.count("Plan for") == 1
    refused = ranks(2).run(under_run, script, "with_lightning", tmp_path / "lightning")[0]
    assert refused.status == 2 and "layerwise.integrations.lightning.Strategy" in refused.err
