"""Fine-tunes the pretrained distilgpt2 under DDP and under a split plan, and compares the losses step by step.

    torchrun --standalone --nproc-per-node 2 experiments/finetune.py [--strategy model] [--steps 20]

The text is the help pages that come with Python. Dropout is off, since plans do not keep its bits.
"""

import argparse
import sys
import tempfile
import warnings
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from records import markdown, publish
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import layerwise
from layerwise.runtime.ranks.groups import join

NAME = "distilbert/distilgpt2"
BATCH, TOKENS = 2, 16
TOLERANCE = 1e-4


def pretrained(source: str) -> nn.Module:
    model: nn.Module = AutoModelForCausalLM.from_pretrained(source, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    return model.train()


def call(tokens: Tensor) -> dict[str, object]:
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def train(model: nn.Module, batches: Tensor) -> Tensor:
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    for tokens in batches:
        loss = model(**call(tokens)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="model")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    device = join()
    if not dist.is_initialized():
        parser.error("start it with torchrun")
    warnings.simplefilter("error", layerwise.FallbackWarning)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = (args.steps + 1) * ranks * BATCH * TOKENS
    text = " ".join(" ".join(topics.values()).split()[:count])
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids[:count], device=device)
    batches, held_out = tokens.view(-1, ranks, BATCH, TOKENS)[:, rank].split(args.steps)

    theirs = train(nn.parallel.DistributedDataParallel(pretrained(NAME).to(device)), batches)
    cluster = f"cpu:{ranks}" if device.type == "cpu" else None
    module = pretrained(NAME).to(device)
    model = layerwise.parallelize(module, (), call(batches[0]), strategy=args.strategy, cluster=cluster)
    ours = train(model, batches)
    gaps = (ours - theirs).abs()
    dist.all_reduce(gaps, dist.ReduceOp.MAX)
    with torch.no_grad():
        logits = model(**call(held_out[0])).logits
    weights = layerwise.full_state_dict(model)
    if rank:
        return 0
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        module.save_pretrained(folder, state_dict=weights)
        reloaded = pretrained(folder).to(device)(**call(held_out[0])).logits
    drift = ((reloaded - logits).norm() / logits.norm()).item()
    cut = sum(any(dim is not None for dim in dims) for dims in model.plan.storage.values())
    rows = ([i + 1, f"{theirs[i]:.6f}", f"{ours[i]:.6f}", f"{gaps[i]:.1e}"] for i in range(args.steps))
    publish(
        "finetune",
        "# Fine-tuning distilgpt2",
        f"Measured on {ranks} {device.type.upper()} ranks in fp32 with torch {torch.__version__}: `{NAME}`, AdamW, "
        f"{BATCH} × {TOKENS} tokens a rank, dropout off. The plan cuts {cut} of {len(model.plan.parameters)} "
        "parameters.",
        f"`torchrun --standalone --nproc-per-node {ranks} experiments/finetune.py --strategy {args.strategy} "
        f"--steps {args.steps}`",
        f"The largest gap to DDP's loss is {gaps.max():.1e}. After `save_pretrained` and `from_pretrained`, the plain "
        f"model's logits differ from the parallel model's by {drift:.1e} of their norm.",
        markdown(["Step", "DDP, rank 0", "layerwise, rank 0", "Largest gap on any rank"], rows, 0),
    )
    return int(max(gaps.max().item(), drift) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
