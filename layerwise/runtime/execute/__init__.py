"""Runs a program's tasks on one rank, as they are or fused."""
