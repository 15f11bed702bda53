"""What goes wrong on a real robot, done to training views: other light, noisy depth, a bad or lost camera."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageEnhance
from scipy.spatial.transform import Rotation

from pmvla_jax.data.config import Augmentation
from pmvla_jax.geometry.cameras import pose_matrix
from pmvla_jax.inputs.observation import View


def augmented(load_views: Callable[[], Sequence[View]], config: Augmentation, seed: int) -> list[View]:
    """Each view has its own draws. At least one camera stays."""
    views, rng = load_views(), np.random.default_rng(seed)
    lost = rng.random(len(views)) < config.lost_camera
    if lost.all():
        lost[rng.integers(len(views))] = False
    return [
        view.covered() if gone else _disturbed(view, config, rng)
        for view, gone in zip(views, lost, strict=True)
    ]


def _disturbed(view: View, config: Augmentation, rng: np.random.Generator) -> View:
    if config.colour:
        picture = Image.fromarray(view.image)
        for quality in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            picture = quality(picture).enhance(rng.uniform(1 - config.colour, 1 + config.colour))
        view = dataclasses.replace(view, image=np.asarray(picture))
    if view.depth is None or view.camera_to_base is None:
        return view
    # As a factor, so that holes stay holes.
    noise = (
        1 + config.depth_noise * rng.standard_normal(view.depth.shape, np.float32)
        if config.depth_noise
        else 1
    )
    turn = Rotation.from_rotvec(rng.normal(0, config.pose_degrees, 3), degrees=True).as_matrix()
    error = pose_matrix(turn, rng.normal(0, config.pose_metres, 3))
    return dataclasses.replace(view, depth=view.depth * noise, camera_to_base=view.camera_to_base @ error)
