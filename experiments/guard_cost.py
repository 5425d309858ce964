"""What checking the guards adds to a training step on a GPU.

    python experiments/guard_cost.py

One model takes steps with the check and without it, in turns. The table also gives the check's own time on the host,
which a step shows only where the GPU has to wait for it.
"""

import statistics
import timeit
from unittest import mock

import torch
from gpu_runs import bf16, median_seconds, training_step, use_one_core, workload
from records import markdown, publish

import layerwise
from layerwise.graph.capture.guards.places import Guards

CASES = {"ResNet-50, batch 32": ("resnet50", 32), "GPT-2, batch 8": ("gpt2", 8)}
TURNS = 15


def measure(name, batch):
    module, x, loss = workload(name, batch)
    with bf16():
        model = layerwise.parallelize(module, (x,), cluster="h100:1")
    step = training_step(model, x, loss)
    with mock.patch.object(Guards, "hold", autospec=True, side_effect=Guards.hold) as hold:
        step(), step()
    (guards,) = hold.call_args.args
    return step, guards


def main():
    caption = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16. Medians of {TURNS} turns."
    header, rows = ["Model", "Step, ms", "Without guards, ms", "Added", "The check on the host, µs"], []
    ready = {label: measure(*case) for label, case in CASES.items()}
    use_one_core()
    for label, (step, guards) in ready.items():
        pairs = []
        for _ in range(TURNS):
            guarded = median_seconds(step, 0.3, 1)
            with mock.patch.object(Guards, "hold", lambda _: True):
                pairs.append((guarded, median_seconds(step, 0.3, 1)))
        added = statistics.median(one / other for one, other in pairs) - 1
        guarded, bare = (1e3 * statistics.median(column) for column in zip(*pairs, strict=True))
        host = 1e6 * statistics.median(timeit.repeat(guards.hold, number=1, repeat=200))
        rows.append([label, f"{guarded:.2f}", f"{bare:.2f}", f"{added:+.2%}", f"{host:.0f}"])
    publish("guard_cost", caption, markdown(header, rows))


if __name__ == "__main__":
    main()
