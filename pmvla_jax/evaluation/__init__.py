"""Rollouts, scores and reports. No JAX."""
