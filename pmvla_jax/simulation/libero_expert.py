"""A scripted expert for `libero_object`: it carries the named object to the basket, from true poses."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from pmvla_jax.geometry.rotations import matrix_to_r6
from pmvla_jax.simulation.libero import Libero

_GAIN, _CLEARANCE, _FINGER_DEPTH = 20, 0.27, 0.035


def expert_actions(world: Libero) -> Iterator[Float[np.ndarray, "10"]]:
    """Actions as the authors' data stores them. The caller steps the world after each."""
    name, basket = world.env.obj_of_interest[:2]
    points = _box_corners(world, name)
    centre, top = (points.min(axis=0) + points.max(axis=0)) / 2, points[:, 2].max()
    # The fingers close along y, so they turn by a quarter where the object is narrower along x.
    turned = np.ptp(points[:, 1]) > np.ptp(points[:, 0]) + 0.01
    facing = Rotation.from_euler("xz", [np.pi, np.pi / 2 * turned])
    grip = np.r_[centre[:2], max(top - _FINGER_DEPTH, 0.012)]
    drop = np.r_[world.readings[f"{basket}_pos"][:2], _CLEARANCE]

    def move(goal: np.ndarray, opening: float, least: int = 0, within: float = 0.01) -> Iterator[np.ndarray]:
        for step in range(60):
            error = goal - world.readings["robot0_eef_pos"]
            turn = (facing * Rotation.from_quat(world.readings["robot0_eef_quat"]).inv()).as_rotvec()
            if step >= least and (least or (np.linalg.norm(error) < within and np.linalg.norm(turn) < 0.1)):
                return
            r6 = matrix_to_r6(Rotation.from_rotvec(np.clip(turn, -0.25, 0.25)).as_matrix())
            yield np.r_[np.clip(_GAIN * error, -1, 1), r6, opening].astype(np.float32)

    yield from move(np.r_[grip[:2], top + 0.07], 1)
    yield from move(grip, 1)
    yield from move(grip, 0, least=10)
    yield from move(np.r_[grip[:2], _CLEARANCE], 0, within=0.03)
    yield from move(drop, 0, within=0.02)
    yield from move(np.r_[drop[:2], grip[2] + 0.1], 0, within=0.03)
    yield from move(drop, 1, least=25)


def _box_corners(world: Libero, name: str) -> Float[np.ndarray, "N 3"]:
    """Of the boxes that make up an object's collision shape."""
    sim, signs = world.env.sim, np.indices((2, 2, 2)).reshape(3, 8).T * 2 - 1
    geoms = map(sim.model.geom_name2id, world.env.objects_dict[name].contact_geoms)
    return np.concatenate(
        [
            sim.data.geom_xpos[g] + (signs * sim.model.geom_size[g]) @ sim.data.geom_xmat[g].reshape(3, 3).T
            for g in geoms
        ]
    )
