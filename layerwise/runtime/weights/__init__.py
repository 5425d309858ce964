"""Puts a model's weights on the ranks: from the model, from files, or from its initialisers."""
