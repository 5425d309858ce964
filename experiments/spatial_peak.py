"""The measured peak of a U-Net on one large image: one rank alone, and spread over all with `replicas=1`.

torchrun --standalone --nproc-per-node 4 experiments/spatial_peak.py
"""

import torch
import torch.distributed as dist
from model_zoo import UNet
from records import markdown, publish
from torch.profiler import ProfilerActivity, profile

import layerwise
from layerwise.runtime.split.tensor import local

WIDTHS, PIXELS = (32, 64, 128, 256), 768


def peak_bytes(model, image):
    """The most that torch has allocated during a step, with the image and the weights."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        model(image).square().mean().backward()
    events = seen.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    before = image.nbytes + sum(local(parameter).nbytes for parameter in model.parameters())
    return before + int(torch.tensor([size for _, size in changes]).cumsum(0).max())


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    image, ranks = torch.randn(1, 3, PIXELS, PIXELS), dist.get_world_size()
    model = layerwise.parallelize(UNet(WIDTHS), (image,), replicas=1, cluster=f"cpu:{ranks}", optimizer="sgd")
    worst = torch.tensor(peak_bytes(model, image))
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        alone = peak_bytes(UNet(WIDTHS), image)
        rows = [["plain PyTorch, one rank", alone >> 20, "1.00×", ""]]
        rows.append([f"worst of {ranks} ranks", int(worst) >> 20, f"{worst / alone:.2f}×", model.plan.peak_bytes >> 20])
        header = [f"U-Net {WIDTHS}, {PIXELS}² pixels, CPU", "Measured peak MiB", "Ratio", "Predicted MiB"]
        publish("spatial_peak", markdown(header, rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
