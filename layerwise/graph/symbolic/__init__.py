"""Graphs that serve many calls: their sizes and numbers are formulas of a few symbols."""
