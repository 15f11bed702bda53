"""The one preprocessing path, from an observation to a batch. No JAX."""
