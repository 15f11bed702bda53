"""Simulated worlds. No JAX."""
