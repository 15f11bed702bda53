"""From actions in a robot's units to what the authors' simulator clients expect."""

import numpy as np
from jaxtyping import Float

from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.geometry.rotations import matrix_to_rotation_vector, r6_to_matrix


def to_commands(actions: Float[np.ndarray, "*b dims"], robot: Embodiment) -> Float[np.ndarray, "*b commands"]:
    """A group with `command_radians` turns from r6 into a rotation vector in those units, within [-1, 1]."""
    parts = np.split(actions, np.cumsum([group.size for group in robot.action])[:-1], axis=-1)
    return np.concatenate(
        [
            np.clip(matrix_to_rotation_vector(r6_to_matrix(part)) / group.command_radians, -1, 1)
            if group.command_radians
            else part
            for group, part in zip(robot.action, parts, strict=True)
        ],
        axis=-1,
        dtype=np.float32,
    )


def libero_controls(actions: Float[np.ndarray, "*b 10"], robot: Embodiment) -> Float[np.ndarray, "*b 7"]:
    """For LIBERO's controller, whose gripper opens at -1 and closes at 1, where the data has 1 and 0."""
    commands = to_commands(actions, robot)
    commands[..., 6] = np.where(commands[..., 6] > 0.5, -1, 1)
    return commands
