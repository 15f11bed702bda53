"""PointmapVLA in JAX. Names load on first use, so importing the package does not import JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pmvla_jax.errors import InputError
    from pmvla_jax.inputs.observation import Observation, View
    from pmvla_jax.policies.jax_policy import Policy, load_policy

__all__ = ["InputError", "Observation", "Policy", "View", "load_policy"]

_HOMES = {
    "InputError": "errors",
    "Observation": "inputs.observation",
    "View": "inputs.observation",
    "Policy": "policies.jax_policy",
    "load_policy": "policies.jax_policy",
}
_PACKAGES = ("geometry", "pytorch")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
