"""A timeout for the collectives in a CUDA graph. torch's own watchdog never sees a replay."""

import os
import sys
import threading
import time

import torch

from layerwise.runtime.ranks.agreement import World

_LAST_WORDS_SECONDS = 5.0  # the store may be on the very rank that has stopped


class Watchdog:
    """Ends the process within the timeout, if its latest replay is still running shortly before that.

    A rank cannot run far ahead of a lost peer, since each forward starts with an agreement. So the latest replay
    stands for all, and the GPU is only asked once there has been none for that long.
    """

    def __init__(self, world: World, device: torch.device) -> None:
        self._world, self._device = world, device
        self._event, self._lock = torch.cuda.Event(), threading.Lock()
        self._deadline: float | None = None  # None while no thread watches
        self._launching = False  # a launch blocks once the GPU's queue is full

    @property
    def _patience_seconds(self) -> float:
        seconds = self._world.timeout.total_seconds()
        return seconds - min(_LAST_WORDS_SECONDS, seconds / 4)

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        with self._lock:
            if self._deadline is None:
                threading.Thread(target=self._watch, name="layerwise watchdog", daemon=True).start()
            self._deadline, self._launching = time.monotonic() + self._patience_seconds, True
        try:
            graph.replay()
            self._event.record()
        finally:
            self._launching = False

    def _watch(self) -> None:
        while True:
            with self._lock:
                assert self._deadline is not None
                left_seconds = self._deadline - time.monotonic()
                if left_seconds <= 0:
                    if self._launching or not self._finished():
                        break
                    self._deadline = None
                    return
            time.sleep(left_seconds)
        # An exception cannot reach a thread that waits for the GPU, and an abort would let it go on with wrong numbers.
        last_words = threading.Thread(target=self._explain, daemon=True)
        last_words.start()
        last_words.join(_LAST_WORDS_SECONDS)
        os._exit(1)

    def _finished(self) -> bool:
        torch.cuda.set_device(self._device)  # or this thread would take memory on GPU 0
        return bool(self._event.query())

    def _explain(self) -> None:
        world = self._world
        print(
            f"layerwise: rank {world.rank} exits, since a CUDA graph with collectives has not finished, and the "
            f"timeout of {world.timeout.total_seconds():g} s is running out (LAYERWISE_TIMEOUT sets it).",
            file=sys.stderr,
            flush=True,
        )
        sys.stdout.flush()
        print(f"layerwise: {world.roll_call()} died or stopped; look there first.", file=sys.stderr, flush=True)
