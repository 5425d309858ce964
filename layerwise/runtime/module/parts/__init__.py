"""A call that no one program serves: the model's own Python runs, and calls programs for the submodules."""
