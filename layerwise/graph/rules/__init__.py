"""The built-in operator rules, one family a file, and their look-up."""

import importlib
import pkgutil
from functools import partial
from types import SimpleNamespace

from layerwise.errors import LayerwiseError
from layerwise.graph.factors import RULES, Rule, Span, spans
from layerwise.graph.ir import Layer
from layerwise.graph.rules import elementwise
from layerwise.graph.symbolic.sizes import formulas_in

for family in pkgutil.iter_modules(__path__):  # each registers its rules
    importlib.import_module(f"{__name__}.{family.name}")


def attach(layer: Layer) -> None:
    """Gives `layer` its operator's rule, with the size of every factor."""
    op = layer.op
    maker = RULES.get(op) or RULES.get(getattr(op, "overloadpacket", None))
    maker = maker or (elementwise.elementwise if elementwise.is_elementwise(op) else None)
    if maker is None or any(0 in value.shape for value in (*layer.operands, *layer.results)):
        return
    try:
        rule = maker(SimpleNamespace(**layer.arguments), [value.shape for value in layer.results])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        names = ", ".join(layer.arguments)
        raise refusal(layer, f"raises {type(error).__name__}: {error}. Its arguments are {names}") from error
    if not isinstance(rule, Rule | None):
        raise refusal(layer, f"returns {type(rule).__name__}, not a Rule or None")
    if rule is not None:
        measure(layer, rule)
        if not rule.any_size and formulas_in([layer.arguments, [value.shape for value in layer.operands]]):
            rule.local = None  # it may hold the example's sizes, and such a layer is never split
        layer.rule, layer.has_rule = rule, True


def refusal(layer: Layer, fault: str) -> LayerwiseError:
    return LayerwiseError(f"The rule for {layer.op_name} (layer '{layer.name}') {fault}. Correct the rule.")


def measure(layer: Layer, rule: Rule) -> None:
    refuse = partial(refusal, layer)
    if any(span and not span.is_disjoint for dims in rule.results for span in spans(dims)):
        raise refuse("lets a result's spans overlap")
    if len(rule.results) != len(layer.results):
        raise refuse(f"describes {len(rule.results)} results, but the operator gives {len(layer.results)}")
    uses = [(value.shape, dims) for value, dims in zip(layer.results, rule.results, strict=True)]
    uses += [(operand.shape, dims) for operand, dims in rule.operands.items()]
    given = set(rule.sizes)
    for shape, dims in uses:
        if len(shape) != len(dims):
            raise refuse(f"gives {len(dims)} dims for a tensor of shape {shape}")
        for size, span in zip(shape, spans(dims), strict=True):
            if span is None or span != Span(span.factor) or span.factor in given:
                continue
            if rule.sizes.setdefault(span.factor, size) != size:
                raise refuse(f"runs factor '{span.factor}' over dims of sizes {rule.sizes[span.factor]} and {size}")
    for span in (span for _, dims in uses for span in spans(dims)):
        if span is not None and span.factor not in rule.sizes:
            raise refuse(f"gives no size for factor '{span.factor}'")
