"""From a dataset's columns to a robot's states, actions and poses, and from actions back."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from pmvla_jax.errors import InputError
from pmvla_jax.formats.robots import Field, PoseFields, Robot
from pmvla_jax.geometry.cameras import pose_matrix
from pmvla_jax.geometry.rotations import from_matrix, matrix_to_r6, r6_to_matrix, to_matrix

Table = Float[np.ndarray, "N width"]
Read = Callable[[Field], Table]  # The whole of a field's column.


def values(field: Field, read: Read) -> Table:
    column, (start, stop) = read(field), field.entries
    if column.shape[1] < stop:
        raise InputError(
            f"column {field.column!r} has {column.shape[1]} entries, so none from {start} to {stop}."
        )
    return column[:, start:stop].astype(np.float64) * field.scale + field.offset


def poses(fields: PoseFields, read: Read) -> Float[np.ndarray, "N 4 4"]:
    """NaN where a pose is missing: not finite, or all zeros."""
    position, rotation = values(fields.position, read), values(fields.rotation, read)
    both = np.concatenate([position, rotation], axis=1)
    present = np.isfinite(both).all(axis=1) & both.any(axis=1)
    result = np.full((len(both), 4, 4), np.nan)
    if present.any():
        result[present] = pose_matrix(_matrices(fields.rotation, rotation[present]), position[present])
    return result


def trajectory(robot: Robot, read: Read) -> tuple[Table, Table, Float[np.ndarray, "action_dim"]]:
    """States, actions, and the action that fills a chunk past the end."""
    state = {name: _measured(field, read) for name, field in robot.state.items()}
    actions, filler = [], []
    for field in robot.action.values():
        action = _measured(field, read)
        if field.relative_to and field.rotation:
            action, still = action @ state[field.relative_to].swapaxes(1, 2), np.eye(3)[None]
        elif field.relative_to:
            action, still = action - state[field.relative_to], np.zeros_like(action[:1])
        elif field.past_end == "zero":
            still = np.eye(3)[None] if field.rotation else np.zeros_like(action[:1])
        else:
            still = action[-1:]
        actions.append(action)
        filler.append(still)
    return _joined(list(state.values())), _joined(actions), _joined(filler)[0]


def states(robot: Robot, read: Read) -> Table:
    return _joined([_measured(field, read) for field in robot.state.values()])


def commands(robot: Robot, actions: Table, read: Read) -> dict[str, Table]:
    """Each group of `actions` as its column stores it."""
    parts = np.split(actions, np.cumsum([field.size for field in robot.action.values()])[:-1], axis=1)
    groups = {}
    for (name, field), part in zip(robot.action.items(), parts, strict=True):
        origin = _measured(robot.state[field.relative_to], read) if field.relative_to else None
        if field.rotation:
            turn = r6_to_matrix(part)
            part = from_matrix(turn if origin is None else turn @ origin, field.rotation)
        elif origin is not None:
            part = part + origin
        groups[name] = (part - field.offset) / field.scale
    return groups


def _measured(field: Field, read: Read) -> np.ndarray:
    table = values(field, read)
    if not np.isfinite(table).all():
        raise InputError(
            f"column {field.column!r} holds NaN or infinity at frame {np.argmin(np.isfinite(table).all(1))}."
        )
    return _matrices(field, table) if field.rotation else table


def _matrices(field: Field, table: Table) -> Float[np.ndarray, "N 3 3"]:
    assert field.rotation
    if field.rotation.startswith("quaternion") and np.abs(np.linalg.norm(table, axis=1) - 1).max() > 0.01:
        raise InputError(
            f"entries {list(field.entries)} of column {field.column!r} are not unit quaternions."
        )
    return to_matrix(table, field.rotation)


def _joined(parts: list[np.ndarray]) -> Table:
    return np.concatenate(
        [matrix_to_r6(part) if part.ndim == 3 else part for part in parts], axis=1, dtype=np.float32
    )
