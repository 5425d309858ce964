"""The measured peak of a Llama whose ranks each have lengths of their own, under `sharded` and under `data`.

torchrun --standalone --nproc-per-node 4 experiments/own_lengths.py
"""

import gc
import random
import warnings

import torch
import torch.distributed as dist
import transformers
from records import markdown, publish
from torch.profiler import ProfilerActivity, profile

import layerwise

SIZES = {"num_hidden_layers": 12, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
VOCABULARY, ROWS, SHORTEST, LONGEST = 2048, 2, 16, 48
WARM_STEPS, STEPS = 2, 1


def text(length):
    ids = torch.randint(VOCABULARY, (ROWS, length))
    return {"input_ids": ids, "labels": ids}


def held_bytes():
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter) and item.is_cpu)
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def measure(strategy):
    """The most that torch has allocated on any rank during whole steps, and the plan's peak for the longest batch."""
    torch.manual_seed(0)
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **SIZES))
    cluster, draw = f"cpu:{dist.get_world_size()}", random.Random(dist.get_rank())
    model = layerwise.parallelize(module, (), text(LONGEST), cluster=cluster, strategy=strategy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    lengths = draw.sample(range(SHORTEST, LONGEST), WARM_STEPS + STEPS)
    lengths[-1] = lengths[-1] if dist.get_rank() else LONGEST

    def train(lengths):
        for length in lengths:
            model(**text(length)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    train(lengths[:WARM_STEPS])
    before = held_bytes()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        train(lengths[WARM_STEPS:])
    events = seen.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    worst = before + torch.tensor([size for _, size in changes]).cumsum(0).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return int(worst), model.plan.peak_bytes, len(model.programs())


def main():
    dist.init_process_group("gloo")
    warnings.simplefilter("error", layerwise.FallbackWarning)
    found = {strategy: measure(strategy) for strategy in ("sharded", "data")}
    if dist.get_rank() == 0:
        rows = [
            [name, peak >> 20, planned >> 20, f"{peak / planned:.2f}×", f"{peak / found['data'][0]:.2f}×", programs]
            for name, (peak, planned, programs) in found.items()
        ]
        title = f"Llama, {SIZES['num_hidden_layers']} layers, AdamW, {dist.get_world_size()} CPU ranks"
        header = [title, "Measured peak MiB", "Planned MiB", "Of the plan's", "Of data's", "Programs"]
        publish("own_lengths", markdown(header, rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
