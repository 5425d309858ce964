"""Predicts the time and memory of a program."""
