"""The `layerwise` command, one file for each of its commands."""
