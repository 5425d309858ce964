"""The executor on programs made by hand, and on built ones with gradients left out."""

import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from small_models import graph_of, mlp

from layerwise.cost_model.cluster.file import load_cluster
from layerwise.cost_model.simulate.simulator import simulator_for
from layerwise.graph.ir import Graph
from layerwise.graph.layout import stored
from layerwise.mesh import Mesh
from layerwise.program.build import Choices, build
from layerwise.program.tasks import BACKWARD, FORWARD, Collective, Phase, Program, Slot, Sum
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.execute.gradients import GradientMemory
from layerwise.runtime.ranks.lanes import Links

CPU = torch.device("cpu")


def executor_of(program, transport=None):
    return Executor(program, Links(0, CPU, lambda *_: transport, lambda _: transport))


def three_phases():
    """b = a + a, d = b + c and e = d + b, where the caller gives c in between."""
    a, b, c, d, e = (Slot(name, 8) for name in "abcde")
    graph = Graph(CPU, [], [], [], [], [], [], [], None)
    phases = [
        Phase("first", [Sum([a, a], [b])], {"a": a}, {}),
        Phase("second", [Sum([b, c], [d])], {"c": c}, {"d": d}),
        Phase("third", [Sum([d, b], [e])], {}, {"e": e}),
    ]
    return Program(graph, graph, Mesh(()), 1, {}, phases)


@pytest.mark.parametrize(("c", "d", "e"), [({"c": torch.tensor(10)}, 12, 14), ({}, 2, 4)])
def test_a_phase_reads_what_any_earlier_one_left(c, d, e):
    executor = executor_of(three_phases())
    call = executor.new_call({})
    assert [executor.run(call, *step) for step in enumerate([{"a": torch.tensor(1)}, c, {}])] == [
        {},
        {"d": d},
        {"e": e},
    ]
    assert not call.values


def test_a_tensor_is_freed_after_its_last_reader():
    executor, a = executor_of(three_phases()), torch.tensor(1)
    call, alive = executor.new_call({}), weakref.ref(a)
    executor.run(call, 0, {"a": a})
    del a
    assert alive() is None
    assert [slot.name for slot in call.values] == ["b"]


def sharded_mlp():
    graph = graph_of(*mlp((512, 512, 512), 4))
    return build(graph, Choices(Mesh((2,)), 2, storage={value.name: (0,) for value in graph.parameters}))


def with_an_early_gather(program):
    """Backward's first collective starts at the end of the forward."""
    count = 1 + next(index for index, task in enumerate(program.backward) if isinstance(task, Collective))
    early = replace(program)
    early.forward, early.backward = program.forward + program.backward[:count], program.backward[count:]
    return early


def shards(program):
    mesh, graph = program.mesh, program.graph
    given = {v: torch.ones(stored(v, mesh, program.storage[v.name]).shape(mesh, 0)) for v in graph.parameters}
    return given | {value: torch.ones(value.shape) for value in graph.inputs}


def test_a_collective_may_start_in_one_phase_and_end_in_the_next():
    program, waits = with_an_early_gather(sharded_mlp()), []

    def transport(destination, source):
        waits.append(mock.Mock(side_effect=lambda: destination.fill_(1)))
        return waits[-1]

    executor, given = executor_of(program, transport), shards(program)
    call = executor.new_call(GradientMemory().destinations(program, given))
    outputs = executor.run(call, FORWARD, given)
    *ended, running = waits
    assert all(wait.called for wait in ended) and not running.called
    executor.run(call, BACKWARD, outputs)
    assert all(wait.call_count == 1 for wait in waits)


def test_the_simulator_lets_such_a_collective_run_beside_the_loss():
    program = sharded_mlp()
    cluster = replace(load_cluster("cpu:2"), cpu_seconds_per_call=0, cpu_seconds_per_byte=0)
    simulator = simulator_for(cluster, program.mesh, False, "sgd")
    events = simulator.run(with_an_early_gather(program)).events
    place = next(index for index, event in enumerate(events) if event.name == "loss")
    assert events[place - 1].lane == "link" and events[place].start < events[place - 1].stop


def test_with_no_gradient_given_the_collectives_are_the_same_and_carry_zeros():
    program, sent = sharded_mlp(), {}
    for seeded in (True, False):
        log = sent[seeded] = []
        executor = executor_of(program, lambda to, flat, log=log: log.append(flat.clone()) or to.fill_(1).sum)
        given = shards(program)
        call = executor.new_call(GradientMemory().destinations(program, given))
        outputs = executor.run(call, FORWARD, given)
        executor.run(call, BACKWARD, outputs if seeded else {})
    assert [flat.shape for flat in sent[True]] == [flat.shape for flat in sent[False]]
    assert sent[True][-1].any() and not sent[False][-1].any()
