"""One program on one rank, bound to the model's tensors. It runs as it is, or fused for the outputs that are read."""

import copy
from collections.abc import Collection, Sequence

from torch import Tensor, nn

from layerwise.errors import first_line
from layerwise.graph.ir import Value
from layerwise.graph.outputs import behind, likely_read
from layerwise.program.tasks import Mean, Program
from layerwise.runtime.execute import fusion
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.module import replay
from layerwise.runtime.module.delivery import Members
from layerwise.runtime.module.job import Job
from layerwise.runtime.module.recording import Recording
from layerwise.runtime.ranks.lanes import Links
from layerwise.runtime.split.tensor import SplitTensor, local


class Runner:
    def __init__(self, program: Program, module: nn.Module, job: Job) -> None:
        self.program, self.module, self.job, graph = program, module, job, program.graph
        self.executor = self.unfused = Executor(program, Links.of(job.ranks))
        self.optimised = False
        self.calls = 0
        named: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self.state = {value: named[value.name] for value in (*graph.parameters, *graph.buffers)}
        self.trained = list(program.gradients)
        self.parameters = {value: self.state[value] for value in self.trained if value.kind == "parameter"}
        self.destinations = job.memory.destinations(program, self.parameters)
        self.members = Members(program, self.parameters, self.destinations)
        self.recording = Recording(job, self.state, self.destinations)
        self.means = any(isinstance(task, Mean) for task in program.backward)
        self.reach = reach(program)
        self.reaches_all = all(len(values) == len(self.trained) for values in self.reach.values())
        saved = {slot.base for task in program.backward for slot in task.reads}
        self.checked = [
            value for value, slot in program.given.items() if slot in saved and value.kind in ("input", "parameter")
        ]
        exposed = saved.union(program.given.values())
        self.copied = [slot.base in exposed or slot.view_of is not None for slot in program.outputs]
        self.random = any(layer.random for layer in graph.layers)
        self.kept = replay.buffers_to_keep(program.source)
        self.apart = {buffer.name for buffer, final in graph.updates if not final.shared}  # after the call
        changing = dict(graph.updates)
        self.constant = [t for value, t in self.state.items() if value not in changing and not t.is_inference()]
        self._guess = likely_read(program.source).intersection(program.output_gradients)
        self._specialised: dict[frozenset[int], Executor] = {}

    @property
    def expected_seeds(self) -> frozenset[int]:
        """The outputs that will get a gradient, as far as is known."""
        return self.job.learnt.seeds.get(tuple(self.program.output_gradients), self._guess)

    def note_seeds(self, seeds: frozenset[int]) -> None:
        """Every rank must note the same."""
        known, key = self.job.learnt.seeds, tuple(self.program.output_gradients)
        known[key] = known.get(key, seeds) | seeds

    def optimise(self, given: dict[Value, Tensor]) -> None:
        """Collective."""
        self.optimised, self.executor = True, self.specialised(self.expected_seeds, given)
        self._specialised = {self.executor.seeds: self.executor}
        if self.job.plan.fuse:
            self.job.ranks.world.agree("compiling", patient=True)

    def specialised(self, seeds: frozenset[int], given: dict[Value, Tensor]) -> Executor:
        """Fused, if the plan says so. All of these draw the same random numbers, and make the same collectives."""
        if seeds not in self._specialised:
            executor = self._specialised[seeds] = copy.copy(self.unfused)
            executor.seeds = seeds
            # Fused code draws in its own way, which a later call with gradients could not repeat.
            if self.job.plan.fuse and (self.program.backward or not self.random):
                try:
                    fusion.fuse(executor, given, self.job.plan.memory_bytes)
                except Exception as error:
                    cause = f"{type(error).__name__}: {first_line(error)}"
                    self.job.warn(f"Compiling failed ({cause}), so kernels run unfused.")
        return self._specialised[seeds]

    def given(self, tensors: Sequence[Tensor]) -> tuple[dict[Value, Tensor], dict[Value, Tensor]]:
        """The tensors as the user has them, and as this rank computes with them."""
        inputs = self.program.graph.inputs
        strays = [value.data.to(self.executor.device) for value in inputs[len(tensors) :] if value.data is not None]
        users = {**dict(zip(inputs, (*tensors, *strays), strict=True)), **self.state}
        if not self.job.splits and SplitTensor not in map(type, tensors):
            return users, users
        return users, {value: local(tensor) for value, tensor in users.items()}

    def reached(self, seeds: Collection[int]) -> Collection[Value]:
        """A parameter that only unread outputs depend on gets no gradient."""
        return self.program.gradients if self.reaches_all else set[Value]().union(*map(self.reach.__getitem__, seeds))


def reach(program: Program) -> dict[int, set[Value]]:
    """For each output with a gradient, the parameters and inputs that it reaches."""
    outputs = {seed: program.source.outputs[seed] for seed in program.output_gradients}
    return {
        seed: {value.stored for value in (output, *behind(program.source, [output]))}.intersection(program.gradients)
        for seed, output in outputs.items()
    }
