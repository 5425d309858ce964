"""A hook whose effects stay inside the call is traced through. Any other is refused, by its module's name."""

import contextvars
import functools
import logging
import time
import warnings

import pytest
import torch
from same_as_ddp import Lambda, batch, train_both, wrap
from torch import nn
from torch.utils.checkpoint import checkpoint

from layerwise.errors import CaptureError
from layerwise.graph.capture import Upcoming, capture

X = batch(0, (3, 4))
COLLECTED = contextvars.ContextVar("collected", default=None)
pytestmark = pytest.mark.filterwarnings("error::layerwise.FallbackWarning")


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


class Scale:
    gain = 2.0

    def __call__(self, module, args, output):
        return output * self.gain


def test_hooks_that_compute_are_traced_and_their_settings_guarded():
    module, scale = layers(), Scale()
    module[0].register_forward_pre_hook(functools.partial(lambda shift, _, args: args[0] + shift, 1))
    model = wrap(module, X)
    with module[1].register_forward_hook(scale):
        for scale.gain in (2.0, 2.0, 3.0):
            torch.testing.assert_close(model(X), module(X))
    torch.testing.assert_close(model(X), module(X))
    assert [program.calls for program in model.programs()] == [2, 1, 1]


def collecting(run=lambda block, x: block(x)):
    """As transformers does: the first call installs hooks for good, and each call gives them a list."""

    def collect(module, args, output):
        if COLLECTED.get() is not None:
            COLLECTED.get().append(output)

    def forward(m, x):
        if not m.installed:
            m.installed = bool([layer.register_forward_hook(collect) for layer in m.block])
        token = COLLECTED.set(found := [])
        output = run(m.block, x)
        COLLECTED.reset(token)
        return output, found

    return Lambda(forward, block=layers(), installed=False).double()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_hooks_that_collect_for_the_call_keep_the_plan(reentrant):
    """What they take out of a reentrant `checkpoint` passes no gradient, unless it is the result."""
    run = [] if reentrant is None else [functools.partial(checkpoint, use_reentrant=reentrant)]
    torch.set_default_dtype(torch.float64)
    try:
        assert [program.calls for program in train_both(collecting(*run), (3, 4)).programs()] == [3]
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_list_that_the_call_empties_again_is_inside_it():
    def forward(m, x):
        return m.block(x) + m.found.pop()

    module = Lambda(forward, block=layers(), found=[])
    module.block[0].register_forward_hook(lambda _, args, output: module.found.append(output))
    torch.testing.assert_close(wrap(module, X)(X), module(X))


def test_a_hook_may_ask_for_a_frozen_layers_gradient():
    module = Lambda(lambda m, x: checkpoint(m.last, m.first(x), use_reentrant=True), first=layers(), last=layers())
    module.first.requires_grad_(False).register_forward_hook(lambda _, args, output: output.requires_grad_())
    wrap(module, X)(X).sum().backward()
    got, module.last[0].weight.grad = module.last[0].weight.grad, None
    module(X).sum().backward()
    torch.testing.assert_close(got, module.last[0].weight.grad)


def once(seen):
    return lambda _, args, output: seen.setdefault("type", type(output)) and None


EFFECTS = {
    "changes 'seen.0'": lambda seen: lambda _, args, output: seen.update({str(len(seen)): 1}),
    "changes 'seen.kept'": lambda seen: lambda _, args, output: seen.update(kept=output),
    "changes 'seen.type'": once,
    "changes '1.shape'": lambda _: lambda module, args, output: setattr(module, "shape", output.shape),
    "`print`": lambda _: lambda _, args, output: print(output.shape),
    "a log": lambda _: lambda *_: logging.getLogger("loud").error("here"),
    "`warn`": lambda _: lambda *_: warnings.warn("here", stacklevel=1),
    "`time`": lambda _: lambda _, args, output: output + time.time(),
    "`save`": lambda _: lambda _, args, output: torch.save(output, "/absent/output.pt"),
    "`_assert_async`": lambda _: lambda _, args, output: torch._assert_async(output.isfinite().all()),
    "tensor values": lambda _: lambda _, args, output: None if output.isfinite().all() else output * 0,
    "a hook on a tensor": lambda _: lambda _, args, output: output.register_hook(torch.neg) and None,
    "cannot be observed": lambda _: print,
}


@pytest.mark.parametrize("cause", EFFECTS)
def test_a_hook_with_an_effect_is_refused_and_has_had_none(cause, capsys):
    module, seen = layers(), {}
    module[1].register_forward_hook(EFFECTS[cause](seen))
    with pytest.raises(CaptureError, match=f"^module '1' has a hook.*{cause}"):
        capture(module, (X,), {}, X.device, upcoming=Upcoming())
    assert not seen and not hasattr(module[1], "shape") and capsys.readouterr() == ("", "")


def test_a_hook_may_not_change_even_once_what_forward_has_read():
    module = Lambda(lambda m, x: m.block(x * bool(m.calls + 1)), block=layers(), calls=0)

    def hook(*_):
        module.calls = 1

    module.block.register_forward_hook(hook)
    with pytest.raises(CaptureError, match=r"^module 'block' has a hook.*changes 'calls'"):
        capture(module, (X,), {}, X.device)


def test_a_backward_hook_is_refused_with_its_line():
    module = layers()
    module.register_full_backward_hook(lambda *_: None)
    with pytest.raises(CaptureError, match=r"^the model has a hook \(test_hooks.py, line \d+\).*backward"):
        capture(module, (X,), {}, X.device)
