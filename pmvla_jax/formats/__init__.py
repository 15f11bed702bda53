"""Architectures, embodiments, and the files and tensor names of a checkpoint. No JAX."""
