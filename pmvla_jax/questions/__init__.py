"""Spatial questions: generating them, and parsing and scoring answers. No JAX."""
