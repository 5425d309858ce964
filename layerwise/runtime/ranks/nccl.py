"""The settings that layerwise gives NCCL."""

import os

import torch
from torch.distributed.distributed_c10d import Store


def leave_buffers_unregistered() -> None:
    """NCCL reads this at its first captured collective, so the process group may exist already.

    By default it registers a captured collective's buffers with the switch or the network card. Its manual wants those
    from `ncclMemAlloc`, and at the same offsets on all ranks, which ours are not. Registered buffers have also hung
    replays across nodes (NVIDIA/nccl#2389), and are suspected with expandable segments (pytorch/torchtitan#3306).
    """
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def allow_shared_gpus(store: Store, rank: int, size: int, device: torch.device) -> None:
    """NCCL refuses two ranks on one GPU unless it takes them for separate hosts, which turns NVLink off. Collective.

    Only UUIDs tell: where each process sees one GPU, as under Slurm, all have `cuda:0`.
    """
    if store.add(f"ranks on {torch.cuda.get_device_properties(device).uuid}", 1) > 1:
        store.set("a GPU is shared", "")
    if store.add("ranks with a GPU", 1) == size:
        store.set("all have a GPU", "")
    store.wait(["all have a GPU"])
    if store.check(["a GPU is shared"]):
        os.environ["NCCL_HOSTID"] = str(rank)
        if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
