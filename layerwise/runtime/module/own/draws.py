"""Random numbers: a restored random state repeats a call's draws.

The plain model, a program that cuts activations and a fused program each turn one state into other draws. So the way
that each drawing call went is remembered by its state, and a call that starts from the same state goes the same way.
"""

import contextlib
import enum
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from layerwise.errors import LayerwiseError
from layerwise.runtime.ranks.groups import Ranks

MOST_REMEMBERED = 4096


class Way(enum.IntEnum):
    NEW = 0
    PLAIN = 1
    UNFUSED = 2
    FUSED = 3


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def state_of(device: torch.device) -> int:
    """A checksum of the generator's state."""
    generator = generator_of(device)
    if device.type == "cuda":
        return hash((generator.initial_seed(), generator.get_offset())) % 2**62
    data = generator.get_state().numpy().tobytes()
    return zlib.crc32(data) << 30 ^ zlib.adler32(data)


def next_seed(device: torch.device) -> int:
    """From the device's own generator, which is the one that the loop restores. It does not wait for a GPU."""
    if device.type != "cuda":
        return int(torch.randint(2**62, (), device="cpu"))
    seed, generator = state_of(device), generator_of(device)
    generator.set_offset(generator.get_offset() + 4)
    return seed


@contextlib.contextmanager
def from_state(device: torch.device, state: torch.Tensor | None) -> Iterator[None]:
    """Draws from `state`, and leaves the generator as it was."""
    generator = generator_of(device)
    before = generator.get_state()
    if state is not None:
        generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)


@contextlib.contextmanager
def own_random_numbers(rank: int, device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Ranks that the user seeded alike still draw different shards, and stay alike afterwards."""
    seed = next_seed(device) if seed is None else seed
    with from_state(device, None):
        generator_of(device).manual_seed(seed + rank * 0x9E3779B1)
        yield


def drawing_alike(ranks: Ranks, replicas: int) -> contextlib.AbstractContextManager[None]:
    """The ranks of one replica must. Collective."""
    run = ranks.world.size // replicas
    if run == 1:
        return contextlib.nullcontext()
    states = ranks.world.agree("a forward call", (state_of(ranks.device),))
    if all(state == states[rank - rank % run] for rank, state in enumerate(states)):
        return contextlib.nullcontext()
    first = ranks.rank - ranks.rank % run
    next_seed(ranks.device)
    return own_random_numbers(first, ranks.device, states[first][0])


def cannot_repeat(cause: str) -> LayerwiseError:
    return LayerwiseError(
        f"This call starts from the random state of an earlier one, but cannot repeat its draws, because {cause}. Make "
        'both calls alike, or plan with strategy="data" and fuse=False.'
    )


class Draws:
    def __init__(self) -> None:
        self._ways: OrderedDict[Hashable, tuple[Way, Any]] = OrderedDict()

    def way(self, call: Hashable) -> tuple[Way, Any]:
        """How an equal call from an equal state went, with what was noted of it."""
        return self._ways.get(call, (Way.NEW, None))

    def note(self, call: Hashable, way: Way, detail: Any = None) -> None:
        self._ways.setdefault(call, (way, detail))
        if len(self._ways) > MOST_REMEMBERED:
            self._ways.popitem(last=False)
