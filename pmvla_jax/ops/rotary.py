"""Rotary position embedding (RoPE), over a grid of patches and over Qwen's (time, row, column) positions."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real


class RotaryEmbedding(NamedTuple):
    cos: Float[Array, "... T n"]
    sin: Float[Array, "... T n"]


def compute_inv_freq(count: int, base: float, dtype: str = "float32") -> Float[np.ndarray, "count"]:
    """Returns `count` float32 frequencies for `base`, rounded to `dtype`."""
    return (base ** (-np.arange(count) / count)).astype(jnp.dtype(dtype)).astype(np.float32)


def embed_grid(coordinates: Real[np.ndarray, "L 2"], inv_freq: Float[np.ndarray, "n"]) -> RotaryEmbedding:
    """Returns the embedding of `coordinates`: all of the row's angles, then all of the column's."""
    angles = (coordinates[:, :, None].astype(np.float32) * inv_freq).reshape(len(coordinates), -1)
    return RotaryEmbedding(jnp.asarray(np.cos(angles)), jnp.asarray(np.sin(angles)))


def embed_interleaved(
    positions: Int[Array, "B T 3"], inv_freq: Float[np.ndarray, "n"], sections: tuple[int, int, int]
) -> RotaryEmbedding:
    """Returns M-RoPE: frequencies cycle through time, row and column, and use time beyond `sections`."""
    index = np.arange(len(inv_freq))
    axis = np.where(index < 3 * np.array(sections)[index % 3], index % 3, 0)
    angles = positions[..., axis] * inv_freq
    return RotaryEmbedding(jnp.cos(angles), jnp.sin(angles))


def apply_rope(x: Float[Array, "... T H e"], rope: RotaryEmbedding) -> Float[Array, "... T H e"]:
    """Rotates channels j and j + n of `x` by angle j. Channels from 2n on are unchanged."""
    count = rope.cos.shape[-1]
    cos, sin = (table[..., None, None, :] for table in rope)
    # A flip, unlike a split and a concatenation, fuses with the adjacent operations in both passes.
    pairs = x[..., : 2 * count].reshape(*x.shape[:-1], 2, count).astype(jnp.float32)
    rotated = pairs * cos + jnp.flip(pairs, axis=-2) * (sin * np.array([[-1], [1]], np.float32))
    rotated = rotated.reshape(*x.shape[:-1], 2 * count).astype(x.dtype)
    return jnp.concatenate([rotated, x[..., 2 * count :]], axis=-1) if 2 * count < x.shape[-1] else rotated
