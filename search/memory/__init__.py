"""Chooses what to keep, recompute and offload under a budget."""
