"""Test accuracy on Fashion-MNIST under DDP and under layerwise's plans, from the same weights and batches.

    apt-get install dataset-fashion-mnist
    torchrun --standalone --nproc-per-node 2 experiments/accuracy.py [--seeds 3] [--epochs 1]

Rounding differs between plans, and training amplifies it. So the gap to DDP is shown beside the gap between seeds.
The data is by Xiao, Rasul and Vollgraf (Zalando Research, 2017).
"""

import argparse
import copy
import statistics
from pathlib import Path

import pandas as pd
import torch
import torch.distributed as dist
from records import markdown, publish
from torch import nn
from torch.nn import functional

import layerwise
from layerwise.launch.training.datasets import Data, open_data
from layerwise.runtime.ranks.groups import join

METHODS = ("ddp", "auto", "owt", "random")
BATCH = 64
EARLY_STEPS = 20


def network() -> nn.Module:
    def stage(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*stage(1, 16), *stage(16, 32), *head)


def train(model: nn.Module, data: Data, seed: int, epochs: int, device: torch.device) -> list[float]:
    rank, ranks, count = dist.get_rank(), dist.get_world_size(), len(data.train.labels)
    steps, generator = count // (BATCH * ranks), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs * steps, cycle_momentum=False)
    losses = []
    for _ in range(epochs):
        order = torch.randperm(count, generator=generator)[: steps * ranks * BATCH].view(steps, ranks, BATCH)
        for indices in order[:, rank]:
            images, labels = data.train.read(indices, data.shape, augment=False), data.train.labels[indices]
            loss = functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    return losses


@torch.no_grad()
def accuracy(weights: dict[str, torch.Tensor], data: Data) -> float:
    """Of the plain model, so that layerwise has no part in the test."""
    model = network().eval()
    model.load_state_dict(weights)
    parts = torch.arange(len(data.test.labels)).split(500)
    guesses = torch.cat([model(data.test.read(part, data.shape, augment=False)).argmax(1) for part in parts])
    return (guesses == data.test.labels).double().mean().item()


def write(runs: pd.DataFrame, setting: str) -> None:
    table = runs.pivot(index="method", columns="seed", values="accuracy").loc[list(METHODS)]
    early = runs.groupby("method")["early_loss_gap"].max()
    header = ["Method", *(f"Seed {seed}" for seed in table), "Mean", f"Loss gap to DDP, first {EARLY_STEPS} steps"]
    rows = []
    for method, row in table.iterrows():
        name, gap = ("DDP", "") if method == "ddp" else (f"layerwise, `{method}`", f"{early[method]:.1e}")
        rows.append([name, *(f"{value:.2%}" for value in [*row, statistics.mean(row)]), gap])
    to_ddp, ddp = (table - table.loc["ddp"]).abs().max(axis=None), table.loc["ddp"]
    gaps = (
        f"The largest gap to DDP on one seed is {100 * to_ddp:.2f} points. "
        f"DDP's own seeds span {100 * (ddp.max() - ddp.min()):.2f} points."
    )
    publish("accuracy", "# Test accuracy on Fashion-MNIST", setting, markdown(header, rows), gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()
    device, data, runs = join(), open_data(args.data), []
    if not dist.is_initialized():
        parser.error("start it with torchrun")
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        start, early = network().to(device), {}
        for method in METHODS:
            if method == "ddp":
                model = nn.parallel.DistributedDataParallel(copy.deepcopy(start))
            else:
                example = torch.zeros(BATCH, *data.shape, device=device)
                strategy = f"random:{seed}" if method == "random" else method
                model = layerwise.parallelize(copy.deepcopy(start), (example,), strategy=strategy, optimizer="momentum")
            early[method] = torch.tensor(train(model, data, seed, args.epochs, device)[:EARLY_STEPS])
            weights = model.module.state_dict() if method == "ddp" else layerwise.full_state_dict(model)
            if dist.get_rank() == 0:
                gap = (early[method] - early["ddp"]).abs().max().item()
                runs.append(
                    {"method": method, "seed": seed, "accuracy": accuracy(weights, data), "early_loss_gap": gap}
                )
                print(runs[-1], flush=True)
    if dist.get_rank() == 0:
        ranks = dist.get_world_size()
        setting = (
            f"Measured on {ranks} {device.type.upper()} ranks in fp32 with torch {torch.__version__}: a CNN with "
            f"BatchNorm, {args.epochs} epoch(s) of {len(data.train.labels):,} images in batches of {ranks} × {BATCH}, "
            f"and {len(data.test.labels):,} test images. "
            "The data is by Xiao, Rasul and Vollgraf (Zalando Research).\n\n"
            f"`torchrun --standalone --nproc-per-node {ranks} experiments/accuracy.py --seeds {args.seeds} "
            f"--epochs {args.epochs}`"
        )
        write(pd.DataFrame(runs), setting)


if __name__ == "__main__":
    main()
