"""Times this job's devices, links and layers."""
