"""The parts of `layerwise train`."""
