import pytest
import torch

from layerwise.cost_model.cluster.collectives import KINDS
from layerwise.cost_model.measure.cluster import measure_cluster

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def measure():
    device = torch.device("cuda", torch.cuda.current_device())
    torch.cuda.reset_peak_memory_stats()
    held_bytes, state = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    with device, torch.autocast("cuda", torch.bfloat16):
        cluster = measure_cluster(device, fresh=True)
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert torch.cuda.max_memory_allocated() - held_bytes < 256 * 2**20
    assert torch.cuda.memory_allocated() - held_bytes <= 64 * 2**20  # cuBLAS keeps its workspace
    return cluster


def test_nccl_ranks_agree(ranks):
    (cluster,) = set(ranks(2, cuda=True).run(measure))
    assert cluster.device.kind == "cuda"
    assert {curve.kind for curve in cluster.node.curves} == set(KINDS) - {"send"}
