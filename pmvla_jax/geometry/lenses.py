"""Lens distortion, in OpenCV's two models. Rays are (x / z, y / z)."""

import dataclasses

import numpy as np
from jaxtyping import Float

Rays = Float[np.ndarray, "*b 2"]

STANDARD_COUNTS, FISHEYE_COUNTS = (4, 5, 8, 12), (4,)
_NEWTON_STEPS, _NUDGE, _TOLERANCE = 20, 1e-7, 1e-8


@dataclasses.dataclass(frozen=True)
class Distortion:
    """(k1, k2, p1, p2[, k3[, k4, k5, k6[, s1, s2, s3, s4]]]), or a fisheye's (k1, k2, k3, k4)."""

    coefficients: tuple[float, ...]
    fisheye: bool = False

    def apply(self, rays: Rays) -> Rays:
        """Where a pinhole camera would have to look, to see what this lens shows of each ray."""
        x, y = rays[..., 0], rays[..., 1]
        r2 = x**2 + y**2
        if self.fisheye:
            radius = np.maximum(np.sqrt(r2), 1e-12)
            angle = np.arctan(radius)
            return rays * (angle * _series(angle**2, *self.coefficients) / radius)[..., None]
        k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4 = (*self.coefficients, *[0.0] * 8)[:12]
        radial = _series(r2, k1, k2, k3) / _series(r2, k4, k5, k6)
        across = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x**2) + r2 * (s1 + s2 * r2)
        down = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y**2) + r2 * (s3 + s4 * r2)
        return np.stack([across, down], axis=-1)

    @np.errstate(all="ignore")
    def undo(self, seen: Rays) -> Rays:
        """By Newton's method. NaN outside the region that the coefficients describe, where they fold over."""
        rays = seen
        for _ in range(_NEWTON_STEPS):
            now = self.apply(rays)
            (a, c), (b, d) = (np.moveaxis(self.apply(rays + e) - now, -1, 0) for e in _NUDGE * np.eye(2))
            (x, y), determinant = np.moveaxis(seen - now, -1, 0), a * d - b * c
            if not (np.hypot(x, y) > _TOLERANCE).any():
                break
            rays = (
                rays + np.stack([d * x - b * y, a * y - c * x], axis=-1) * (_NUDGE / determinant)[..., None]
            )
        found = (np.hypot(x, y) <= _TOLERANCE) & (determinant > 0) & (a > 0)
        return np.where(found[..., None], rays, np.nan)


def _series(x: np.ndarray, *coefficients: float) -> np.ndarray:
    return np.polynomial.polynomial.polyval(x, (1, *coefficients))
