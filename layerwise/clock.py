"""When the import of layerwise began. It comes first, and torch's takes seconds."""

import time

STARTED = time.perf_counter()
