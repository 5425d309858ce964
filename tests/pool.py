"""Ranks that stay alive between tests, since starting them costs more than most tests do."""

import contextlib
import importlib.util
import inspect
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

COLLECTIVE_TIMEOUT_SECONDS = 120
GRACE_SECONDS = 2  # after one rank fails, for the others to report too


class RankError(AssertionError):
    """A function failed on a rank. The message holds the rank's traceback."""


@cache
def _load(name: str, path: str) -> ModuleType:
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(rank: int, size: int, cuda: bool, folder: str, pipe: Connection) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if cuda:
        if torch.cuda.device_count() < size:
            os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    timeout = timedelta(seconds=COLLECTIVE_TIMEOUT_SECONDS)
    dist.init_process_group("nccl" if cuda else "gloo", f"file://{folder}/store", timeout, size, rank)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            module_name, path, name, arguments = pipe.recv()
            try:
                function = getattr(_load(module_name, path), name)
                args, kwargs = pickle.loads(arguments)
                torch.set_default_dtype(torch.float64)
                torch.manual_seed(0)
                reply = pickle.dumps((function(*args, **kwargs), None))
            except BaseException:  # pytest's own failures are not Exceptions
                reply = pickle.dumps((None, traceback.format_exc()))
            pipe.send_bytes(reply)


@cache
def _fork_server() -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preload"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # older servers ignore our `sys.path`
        forkserver.ensure_running()
    return context


class Pool:
    """`size` ranks in one process group. They start on first use, and again after a failure."""

    def __init__(self, size: int, cuda: bool = False, timeout_seconds: float = 240) -> None:
        self.size, self.cuda, self.timeout_seconds = size, cuda, timeout_seconds
        self._workers: list[tuple[Any, Connection]] = []

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="layerwise-pool-")
        context = _fork_server()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, self.cuda, self._folder.name, theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def close(self) -> None:
        for process, _ in self._workers:
            process.kill()
        for process, pipe in self._workers:
            process.join()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = []

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a top-level function of a test module on every rank, and returns their results in rank order."""
        __tracebackhide__ = True
        if not self._workers:
            self._start()
        path = str(Path(inspect.getfile(inspect.unwrap(function))).resolve())
        request = (function.__module__, path, function.__name__, pickle.dumps((args, kwargs)))
        try:
            for _, pipe in self._workers:
                pipe.send(request)
            return self._collect()
        except BaseException:
            self.close()  # the ranks may be out of step
            raise

    def _collect(self) -> list[Any]:
        __tracebackhide__ = True
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        results, faults = [None] * self.size, []
        deadline = time.monotonic() + self.timeout_seconds
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank], fault = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    fault = "the process died"
                if fault:
                    faults.append(f"rank {rank}: {fault}")
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if waiting:
            faults.append(f"no answer from ranks {sorted(waiting.values())}")
        if faults:
            raise RankError("\n".join(faults[:2] + [f[:7] + " ... " + f.splitlines()[-1] for f in faults[2:]]))
        return results
