"""What a whole job on the GPU needs: budgets, rehearsals, and an orderly end with graphs alive."""

import re
import signal
import subprocess
import sys

import pytest
import torch
from commands import write_models
from same_as_ddp import train_both
from small_models import residual_stack

import layerwise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LOOP = """
import itertools, os, sys
import torch
from torch import nn
import layerwise

x = torch.randn(8, 16, device=f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}")
module = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to(x.device)
model = layerwise.parallelize(module, (x,), cluster="h100:2", strategy="model", fuse=False, streams=2)
try:
    for step in itertools.count():
        model(x).square().mean().backward()
        if step == 3:
            assert model.measurements()["kernels"]
            os.write(1, b"replaying\\n")
            if "interrupt" not in sys.argv:
                break
finally:
    if "destroy" in sys.argv:
        torch.distributed.destroy_process_group()
    os.write(1, b"ended\\n")
"""


def ends_cleanly(folder, words, started, interrupt):
    """Runs two ranks until `started(stdout)` and then to their end. Returns their status, later output and errors."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *words]
    with (
        (folder / "errors").open("w") as errors,
        subprocess.Popen(launch, bufsize=0, stdout=subprocess.PIPE, stderr=errors) as job,
    ):
        try:
            assert started(job.stdout), (folder / "errors").read_text()
            if interrupt:
                job.send_signal(signal.SIGINT)
            output = job.communicate(timeout=90)[0]
        finally:
            job.terminate()
    log = (folder / "errors").read_text()
    assert not re.search(r"SIGKILL|Timeout \(|terminate called|Segmentation", log), log
    return job.returncode, output, log


@pytest.mark.parametrize("ending", ["", "destroy", "interrupt", "interrupt destroy"])
def test_a_job_ends_with_its_graphs_alive(tmp_path, ending):
    (tmp_path / "loop.py").write_text(LOOP)
    words, interrupt = (tmp_path / "loop.py", *ending.split()), "interrupt" in ending
    status, output, log = ends_cleanly(tmp_path, words, lambda out: out.readline() == b"replaying\n", interrupt)
    assert output.count(b"ended") == 2, log
    assert "KeyboardInterrupt" in log if interrupt else status == 0, log


def test_ctrl_c_ends_the_train_command(tmp_path):
    words = "-m", "layerwise", "train", "--epochs=10000", "--strategy=owt", "--no-fuse", "--streams=2"
    status, output, log = ends_cleanly(tmp_path, words, lambda out: any(b"epoch 1/" in line for line in out), True)
    assert status != 0 and b"Test accuracy" not in output, log


def under_a_budget(strategy):
    shape, options = (256, 3, 48, 48), {"strategy": strategy, "optimizer": "momentum"}
    x = torch.empty(shape, dtype=torch.float64, device="meta")
    free = layerwise.find_plan(residual_stack(), (x,), cluster="h100:2", fuse=False, **options)
    model = train_both(residual_stack().cuda(), shape, steps=2, memory=free.peak_bytes // 2, **options)
    return bool(model.plan.saved and model.measurements()["kernels"])


@pytest.mark.parametrize("strategy", ["data", "sharded"])
def test_a_tight_budget_gives_ddps_gradients_and_buffers(ranks, strategy):
    assert all(ranks(2, cuda=True).run(under_a_budget, strategy))


def test_one_gpu_rehearses_a_plan_for_many(tmp_path):
    model, plan = f"{write_models(tmp_path)}:net", tmp_path / "plan.json"
    planning = "plan", model, "--input", "64x3x8x8", "--cluster", "h100:2x8", "--strategy", "owt", "--no-fuse"
    for words in ((*planning, "--measure", "-o", plan), ("rehearse", plan, "--model", model)):
        done = subprocess.run([sys.executable, "-m", "layerwise", *words], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
    assert re.search(r"Rank 0 of 16 .*simulated.*\nstep  measured .*\npeak  measured", done.stdout)
