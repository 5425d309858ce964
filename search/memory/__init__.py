"""What a plan may do to fit in memory."""
