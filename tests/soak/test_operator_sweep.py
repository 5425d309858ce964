"""Every sample in torch's `op_db` and `module_db` gives torch's own result, split and unsplit."""

import contextlib

import pytest
import torch
import torch_samples
from operator_sweep import sweep
from pool import Pool
from sweep_on_ranks import sweep_on_ranks

with contextlib.closing(Pool(1)) as asked:
    (NAMES,) = asked.run(torch_samples.names)

pytestmark = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()], scope="module")


@pytest.fixture(scope="module")
def worker(device):
    with contextlib.closing(Pool(1, device == "cuda", timeout_seconds=3600)) as pool:
        yield pool


@pytest.fixture(scope="module")
def pair(device):
    with contextlib.closing(Pool(2, device == "cuda")) as pool:
        yield pool


@pytest.mark.parametrize("name", NAMES)
def test_every_split(worker, record_property, device, name):
    ((counts, faults),) = worker.run(sweep, name, device)
    record_property("counts", dict(counts))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", NAMES)
def test_on_ranks(pair, record_property, device, name):
    record_property("counts", dict(pair.run(sweep_on_ranks, name, device)[0]))
