"""What is a replica's own under DDP: its buffers, its random draws, and its gradient before the mean."""
