"""Views from a robosuite simulation, as the authors' clients read them."""

from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from pmvla_jax.geometry.cameras import Pose, intrinsics_from_fov, invert_pose, pose_matrix
from pmvla_jax.inputs.observation import View

DEPTH_SIDE = 256
POLICY_SIZE = (224, 224)


def metres(sim: Any, buffer: Float[np.ndarray, "H W"]) -> Float[np.ndarray, "H W"]:
    """From the depth buffer, in its own float32."""
    near, far = (
        float(plane * sim.model.stat.extent) for plane in (sim.model.vis.map.znear, sim.model.vis.map.zfar)
    )
    return near / (1 - np.clip(np.nan_to_num(buffer, nan=1), 0, 1) * (1 - near / far))


def view(
    sim: Any,
    camera: str,
    image: UInt8[np.ndarray, "h w 3"],
    buffer: Float[np.ndarray, "H W"],
    base: Pose,
    *,
    mirrored: bool,
) -> View:
    """`buffer` is raw, with its bottom row first, and `image` is ready. LIBERO's data is mirrored."""
    index, depth = sim.model.camera_name2id(camera), metres(sim, buffer)[::-1]
    intrinsics = intrinsics_from_fov(sim.model.cam_fovy[index], *depth.shape)
    if mirrored:
        depth, intrinsics[0, 0] = depth[:, ::-1], -intrinsics[0, 0]
    # MuJoCo's cameras look along -z, with y up.
    pose = pose_matrix(sim.data.cam_xmat[index].reshape(3, 3) * (1, -1, -1), sim.data.cam_xpos[index])
    return View(image, depth, intrinsics, invert_pose(base) @ pose)
