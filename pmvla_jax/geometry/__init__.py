"""Cameras, pointmaps, rotations and 3D boxes. Metres and radians; camera axes are OpenCV's."""

from pmvla_jax.geometry.cameras import pointmap

__all__ = ["pointmap"]
