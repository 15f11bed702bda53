"""The model's heavy operations, as pure JAX functions."""
