"""Builds a model and an example call from their names."""
