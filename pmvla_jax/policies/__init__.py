"""Loaded models that act and answer."""
