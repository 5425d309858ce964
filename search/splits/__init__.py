"""Chooses a split for each layer and a storage for each parameter."""
