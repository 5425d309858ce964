"""Attention: its rules, and the pass that proves what a mask means so that no dense one is needed."""

from layerwise.graph.rules.attention import factors as factors  # it registers the rules
