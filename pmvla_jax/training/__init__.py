"""Objectives, optimiser, sharding, the step and the loop."""
