"""Where the weights of a model on the meta device come from."""
