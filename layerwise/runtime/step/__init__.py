"""`train_step`: a whole training step."""
