"""Finds the layers that can write their result over their first operand (Layrub's reuse within a layer).

Capture made `relu_` and `+=` functional. Fused kernels reuse buffers by themselves; this does it for the rest.
"""

from collections import Counter

from layerwise.program.tasks import Forward, Program, Task


def overwriters(program: Program) -> set[Task]:
    readers = Counter(slot for task in program.tasks for slot in task.reads)
    readers.update(program.outputs)
    fresh = {t.writes[0] for t in program.forward if isinstance(t, Forward) and "fresh" in t.placed.layer.traits}
    found: set[Task] = set()
    for task in program.forward:
        if isinstance(task, Forward) and task.reads and task.reads[0] in fresh and readers[task.reads[0]] == 1:
            layer = task.placed.layer
            alike = len({(value.shape, value.dtype, value.shared) for value in (*layer.operands, *layer.results)}) == 1
            if alike and layer.rule.local is None and not layer.writes and layer.rule.in_place:
                found.add(task)
    return found
