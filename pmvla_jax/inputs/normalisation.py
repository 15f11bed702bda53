"""Between a robot's units and the network's."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from pmvla_jax.errors import InputError
from pmvla_jax.formats.embodiment import Group
from pmvla_jax.formats.statistics import Summary

Vectors = Float[np.ndarray, "*b dims"]


@dataclasses.dataclass(frozen=True)
class Scaler:
    """Maps x to (x - centre) / spread, with the authors' rules for a dimension that never changes."""

    centre: Float[np.ndarray, "dims"]
    spread: Float[np.ndarray, "dims"]
    bound: Float[np.ndarray, "dims"]
    standardised: Bool[np.ndarray, "dims"]
    used: Bool[np.ndarray, "dims"]

    @classmethod
    def of(cls, groups: tuple[Group, ...], summary: Summary) -> Self:
        members = [group for group in groups for _ in range(group.size)]
        if any(len(values) != len(members) for values in dataclasses.astuple(summary)):
            names = ", ".join(f"{group.name} ({group.size})" for group in groups)
            raise InputError(
                f"The statistics have {len(summary.mean)} dimensions, but the robot has {names}."
            )
        scaling = np.array([group.scaling for group in members])
        standardised = scaling == "mean_std"
        # A gripper that moves in under 1% of the frames has equal quantiles, and needs its whole range.
        by_quantile = (scaling == "quantile") & np.less(summary.q01, summary.q99)
        low, high = (
            np.where(by_quantile, summary.q01, summary.min),
            np.where(by_quantile, summary.q99, summary.max),
        )
        centre = np.where(standardised, summary.mean, (low + high) / 2)
        spread = np.where(standardised, summary.std, (high - low) / 2)
        if not np.isfinite([centre, spread]).all():
            raise InputError("The statistics hold NaN or infinity.")
        bound = np.where(scaling == "quantile", 1, [group.clip or np.inf for group in members])
        return cls(centre, spread, bound, standardised, np.array([group.used for group in members]))

    def unclipped(self, values: Vectors) -> Vectors:
        constant = self.spread == 0
        scaled = (values - self.centre) / np.where(constant, 1, self.spread)
        return np.where(constant, np.where(self.standardised, values, 0), scaled)

    def normalise(self, values: Vectors) -> Vectors:
        return np.clip(self.unclipped(values), -self.bound, self.bound)

    def restore(self, values: Vectors) -> Vectors:
        return (values * self.spread + self.centre).astype(np.float32)
