"""Imports what nearly every test needs, once for pytest's process and once for all the ranks that are forked.

Nothing here may start CUDA or a thread, which would not survive a fork.
"""

import gc
import importlib

for name in ("torch", "torch.distributed.tensor", "torch._dynamo", "pytest", "layerwise"):
    importlib.import_module(name)

# A capture may search the heap, as the collector does. Both now skip these modules, but no test's own objects.
gc.collect()
gc.freeze()
