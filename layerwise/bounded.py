"""The cache for a function of shapes. A long job meets ever new ones, so only the latest are kept."""

import functools

MOST_ENTRIES = 2**15  # of each function. A search of ResNet-50 for 1,024 ranks makes up to 13,000.

bounded_cache = functools.lru_cache(MOST_ENTRIES)
