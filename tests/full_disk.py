"""A disk that fills up, without a mount."""

import contextlib
import resource


@contextlib.contextmanager
def room_for(size_bytes):
    """No file of this process can grow larger. Python ignores the signal, so a write raises."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
