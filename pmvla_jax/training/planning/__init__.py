"""Whether a job fits hardware that is absent, and roughly how long it takes."""

from pmvla_jax.training.planning.planner import Plan, plan

__all__ = ["Plan", "plan"]
