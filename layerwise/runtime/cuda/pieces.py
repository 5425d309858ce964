"""Captures a call straight from the executor's steps, on one stream, in the time that launching them takes.

A tape and its schedule take seconds, which a size among hundreds cannot repay. And each rank has sizes of its own, so
nothing that the ranks do together may be captured:

    [ graph ] gather [ graph ] wait [ graph ] store, mean [ graph ] wait

Transfers and stores are launched between the pieces as in any other call. So a rank captures and replays alone.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.errors import first_line
from layerwise.garbage import without_collection
from layerwise.graph.ir import Value
from layerwise.graph.symbolic.sizes import Sizes
from layerwise.program.tasks import FORWARD
from layerwise.runtime.cuda.pool import Captured, PhaseGraph, PoolSlot, on_the_capture_stream
from layerwise.runtime.cuda.tape import REFUSE_WAITING, NotReplayableError
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.execute.gradients import Destinations
from layerwise.runtime.ranks.lanes import Lane, Lanes, Pending, Transport


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, which the pool may give to other graphs too."""
    storage = _torch.borrow_storage(tensor.untyped_storage())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class Cutter(Lanes):
    """Lanes that run nothing. They end the graph that is being captured, note what is to be done, and begin another."""

    def __init__(self, device: torch.device, captured: Captured, slot: PoolSlot) -> None:
        super().__init__(device)
        self.captured, self.slot, self.real = captured, slot, Lanes(device)
        self.actions: list[Callable[[], object]] = []
        self.is_open = False

    def begin(self) -> None:
        self.captured.graphs.append(torch.cuda.CUDAGraph())
        self.captured.graphs[-1].capture_begin(self.slot.handle, capture_error_mode="thread_local")
        self.is_open = True

    def end(self) -> None:
        self.is_open = False
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.captured.graphs[-1].capture_end()
        if not any("Graph is empty" in str(warning.message) for warning in caught):
            self.actions.append(self.captured.graphs[-1].replay)

    def between(self, action: Callable[[], object]) -> None:
        if self.is_open:  # or else an error has ended the capture, and a transfer is being dropped
            self.end()
            self.actions.append(action)
            self.begin()

    def launch(self, lane: Lane, transport: Transport, destination: Tensor, source: Tensor, name: str) -> Pending:
        start = functools.partial(self.real.launch, lane, transport, borrowed(destination), borrowed(source), name)
        running: list[Pending] = []
        self.between(lambda: running.append(start()))
        return Pending(destination, source, lambda: self.between(lambda: running.pop().wait()))

    def as_one_kernel(self, name: str, run: Callable[..., None], written: list[Tensor], read: list[Any]) -> None:
        self.between(functools.partial(run, written, [t if t is None else borrowed(t) for t in read]))


@without_collection()  # destroying some other graph would end the capture
def capture_in_pieces(
    executor: Executor,
    given: Mapping[Value, Tensor],
    destinations: Destinations,
    slot: PoolSlot,
    sizes: Sizes = (),
    familiar: bool = False,
) -> Captured:
    """Nothing runs meanwhile. A call of these sizes must have run before, so that its kernels are tuned."""
    device, captured, _others = executor.device, Captured(executor), slot.open()
    cutter = Cutter(device, captured, slot)
    call = captured.call = executor.new_call(destinations, lanes=cutter, sizes=sizes)
    call.familiar = familiar and executor.warm_up(call)
    state = {value: tensor.detach() for value, tensor in given.items() if value.kind != "input"}
    forms: Mapping[Any, Tensor] = {value: tensor for value, tensor in given.items() if value.kind == "input"}
    mode, reserved_bytes = torch.cuda.get_sync_debug_mode(), torch.cuda.memory_reserved(device)
    try:
        _torch.set_sync_debug_mode(REFUSE_WAITING)
        with on_the_capture_stream(device), torch.inference_mode(False):
            for index in range(len(executor.steps) if executor.program.backward else 1):
                cutter.actions = []
                cutter.begin()
                try:
                    takes = {key: torch.empty_like(form, requires_grad=False) for key, form in forms.items()}
                    taken = {key: borrowed(tensor) for key, tensor in takes.items()}
                    gives = {key: borrowed(t) for key, t in executor.run(call, index, state | takes).items()}
                    del takes
                finally:
                    cutter.end()
                captured.phases.append({False: PhaseGraph(functools.partial(play, cutter.actions), taken, gives)})
                forms = {seed: gives[seed] for seed in executor.seeds if index == FORWARD}
    except BaseException as error:
        captured.destroy()
        if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
            raise NotReplayableError(first_line(error)) from error
        raise
    finally:
        _torch.set_sync_debug_mode(mode)
        _torch.free_matmul_workspaces()
        call.values, call.lanes = {}, cutter.real
        slot.grown_bytes += max(torch.cuda.memory_reserved(device) - reserved_bytes, 0)
    slot.members.add(captured)
    return captured


def play(actions: list[Callable[[], object]]) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for action in actions:
            action()
