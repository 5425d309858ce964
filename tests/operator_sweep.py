"""Runs torch's samples through capture and the rules, beside torch itself. One process imitates the ranks."""

import itertools
import random
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch_samples

from layerwise import _torch
from layerwise.errors import CaptureError, LayerwiseError, first_line
from layerwise.graph import check
from layerwise.graph.capture import capture
from layerwise.graph.local import Placed
from layerwise.mesh import Mesh
from layerwise.runtime.execute.executor import fold_constants

PACKAGE = Path(_torch.__file__).parents[1]
LARGE = 10**6  # elements: such a sample runs only as given
UNSET = ("empty", "new_empty")  # the names of operators whose results hold whatever was in memory


def seeds_for(outputs):
    """Every element counts differently, so that a misplaced gradient shows."""
    return {
        index: torch.linspace(0.5, 2, t.numel(), device=t.device).cos().view(t.shape).to(t.dtype)
        for index, t in enumerate(outputs)
    }


def backward(outputs, leaves):
    return check.gradients(outputs, seeds_for(outputs), [leaf for leaf in leaves if leaf.requires_grad])


def by_torch(sample):
    """The outputs, the arguments and buffers afterwards, and the gradients. None if torch refuses the sample."""
    module = torch_samples.twin(sample.module)
    try:
        given = [tensor.clone() for tensor in sample.tensors]
        outputs = module(*given)
        return outputs, [*given, *module.buffers()], backward(outputs, [*sample.tensors, *module.parameters()])
    except Exception:
        return None


def by_graph(graph, sample):
    """The same from the graph's layers, unsplit. Also gives each value's tensor."""
    state = dict(itertools.chain(sample.module.named_parameters(), sample.module.named_buffers()))
    known = fold_constants(graph, graph.device) | {v: v.data for v in graph.inputs}
    known |= dict(zip(graph.inputs, sample.tensors, strict=False))
    known |= {value: state[value.name] for value in graph.parameters + graph.buffers}

    def tensor(value):
        return known[value] if value in known else known[value.stored].to(value.dtype)

    for layer in graph.layers:
        with torch.set_grad_enabled(layer.grad_enabled):
            function = Placed(layer, (), Mesh(()), 1).function(0, graph.device, graph.compact)
            known.update(zip(layer.results, function([tensor(v) for v in layer.operands]), strict=True))
    outputs, finals = [tensor(value) for value in graph.outputs], dict(graph.updates)
    buffers = [*sample.tensors, *(known[finals.get(value, value)] for value in graph.buffers)]
    return (outputs, buffers, backward(outputs, [*sample.tensors, *sample.module.parameters()])), known


def agrees(got, want, signs=True, places=True):
    """Where torch gives a number, the same number. Where it does not, no tensor of numbers either.

    torch's own kernels disagree on what is NaN and what is infinite. So an infinity must keep its sign only with
    `signs`. Without `places`, a tensor that is spoilt in torch may be spoilt in more elements.
    """
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not (want.is_floating_point() or want.is_complex()) or (finite := want.isfinite()).all():
        return check.agree(got, want)
    same = finite if places else finite & got.isfinite()
    if signs and not want.is_complex():
        same = same | want.isinf()
    return not got.isfinite().all() and not got[want.isinf()].isfinite().any() and check.agree(got[same], want[same])


def is_defined(results):
    return not any(result.isnan().any() for result in results)


def compare(found, expected, values=True):
    for kind, ours, theirs in zip(("output", "argument or buffer", "gradient"), found, expected, strict=True):
        for index, (got, want) in enumerate(zip(ours, theirs, strict=True)):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{kind} {index} has another shape or dtype"
            signs = kind != "gradient" and is_defined(expected[0])
            assert not values or agrees(got, want, signs), f"{kind} {index} differs"


def differences(trial):
    """0·inf is NaN. A convolution's shard adds such terms to its gradients, for the rows that it crops. Causal
    attention's shard lacks torch's, for the keys that it never sees."""
    layer = trial.step.layer
    count = len(layer.results)
    signs = is_defined(trial.expected[:count])
    for index, (name, got, want) in enumerate(zip(trial.names, trial.found, trial.expected, strict=True)):
        if layer.arguments.get("is_causal"):
            want = torch.where(want.isnan(), got, want)
        if not agrees(got, want, signs and index < count, index < count or not layer.is_convolution):
            yield name


def is_repeatable(name, graph):
    return not name.startswith(UNSET) and not any(layer.random for layer in graph.layers)


def is_our_fault(refusal):
    """Whether capture declined because of an exception in layerwise's own code, or in what a rule or rewrite ran."""
    cause = refusal.__cause__
    if cause is None or isinstance(cause, LayerwiseError):
        return False
    files = [Path(frame.filename) for frame in traceback.extract_tb(cause.__traceback__)]
    return files[-1].is_relative_to(PACKAGE) or any(f.name in ("analysis.py", "rewrites.py") for f in files)


class Sweep:
    """Of one operator or module."""

    def __init__(self, name, device):
        self.name, self.device = name, torch.device(device, 0) if device == "cuda" else torch.device(device)
        self.counts, self.faults, self.seen = Counter(), [], set()

    def run(self, sample):
        draw = torch_samples.drawn_for(self.name, sample)
        torch.manual_seed(draw.getrandbits(32))
        if sum(tensor.numel() for tensor in sample.tensors) > LARGE:
            return self.run_alike([("as given", sample)], draw)
        infinite = [] if self.name in torch_samples.NO_INFINITIES else list(torch_samples.with_infinities(sample, draw))
        self.run_alike([("as given", sample), *(("with infinities", each) for each in infinite)], draw)
        if empty := torch_samples.valid_and_empty(self.name, sample, draw):
            self.run_alike([("emptied", empty)], draw)

    def run_alike(self, cases, draw):
        """Cases that differ only in their numbers share a capture."""
        graph = None
        for position, (kind, sample) in enumerate(cases):
            risky = self.device.type == "cuda" and position and not torch_samples.is_valid(sample)
            if risky or (expected := by_torch(sample)) is None:
                self.counts["refused by torch"] += 1
                continue
            try:
                graph = graph or capture(sample.module, sample.tensors, {}, self.device, compact=draw.random() < 0.5)
            except CaptureError as error:
                if is_our_fault(error):
                    return self.fail(sample, "capture", error)
                self.counts["declined by capture"] += len(cases) - position
                return
            except Exception as error:
                return self.fail(sample, "capture", error)
            try:
                found, known = by_graph(graph, sample)
                compare(found, expected, is_repeatable(self.name, graph))
                self.split(graph, known, position, draw)
                self.counts[f"equal {kind}"] += 1
            except Exception as error:
                self.fail(sample, "run", error)

    def split(self, graph, known, position, draw):
        """A layer that an earlier sample had too, at the same sizes, is not split again."""
        for layer in graph.layers:
            operands = [check.example(value, known) for value in layer.operands]
            key = layer.describe(), position, tuple(bool(t.isfinite().all()) for t in operands)
            if not layer.shared and key not in self.seen and (layer.has_rule or not position):
                self.seen.add(key)
                meshes = [(2,)] if position else [(2,), (2, 2) if draw.random() < 0.1 else (3,)]
                self.judge(check.trials(graph, layer, operands, meshes, (1,) if position else (1, 2)))

    def judge(self, trials):
        try:
            for trial in trials:
                self.counts["splits"] += any(trial.step.split)
                if not (trial.step.layer.random or self.name.startswith(UNSET)):
                    assert not (names := list(differences(trial))), f"{names[0]} differs for {check.where(trial.step)}"
        except RuntimeError as error:  # the whole operator's own, since a shard's arrives as a LayerwiseError
            if "ill-defined" not in str(error):  # a complex SVD refuses most gradients
                raise

    def fail(self, sample, where, error):
        shapes = [tuple(tensor.shape) for tensor in sample.tensors]
        self.counts["faults"] += 1
        self.faults.append(
            f"{self.name}, sample {sample.label} {shapes}, {where}: {type(error).__name__}: {first_line(error)}"
        )


def sweep(name, device="cpu", most=None):
    """The counts and the faults of an operator's samples: all, or `most` that are spread over them."""
    with warnings.catch_warnings(action="ignore"):
        samples, state = torch_samples.samples(name, device), Sweep(name, device)
        if most is not None and len(samples) > most:
            samples = random.Random(name).sample(samples, most)
        for sample in samples:
            state.counts["samples"] += 1
            state.run(sample)
    _torch.forget_fake_shapes()
    return state.counts, state.faults
