"""Whether a frame's depth and cameras make sense, and what is likely wrong if they do not."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from pmvla_jax.geometry.cameras import Pose, invert_pose
from pmvla_jax.inputs.observation import View

Repair = Callable[[View], View]

ROBOT_DEPTHS, SCENE_DEPTHS = (0.05, 8.0), (0.1, 300.0)  # Plausible medians, in metres.
_GRID = (48, 48)
_LEAST_OVERLAP = 60  # Points that two cameras have to share for a verdict.
_DISAGREE, _AGREE = 0.5, 0.25
_UNIT_ERRORS = (10, 0.1, 100, 0.01, 1000, 0.001)


def geometry_faults(
    views: Mapping[str, View], on_robot: bool, world_to_base: Pose
) -> Iterator[tuple[str, str]]:
    """Each fault as (camera, what is wrong). Views without depth are passed over."""
    sound, invert = {}, functools.partial(_inverted, world_to_base=world_to_base)
    for name, view in views.items():
        if view.depth is None:
            continue
        if fault := _own_fault(view, on_robot, invert):
            yield name, fault
        elif (view.depth > 0).any():
            sound[name] = view
    for first, second in itertools.combinations(sound, 2):
        if (share := _conflict(sound[first], sound[second])) is not None and share > _DISAGREE:
            yield _diagnose(first, second, sound, share, invert)


def _own_fault(view: View, on_robot: bool, invert: Repair) -> str | None:
    assert view.depth is not None and view.camera_to_base is not None
    if not (valid := view.depth > 0).any():
        return "no pixel has a usable depth; is the depth unit right?"
    nearest, farthest = ROBOT_DEPTHS if on_robot else SCENE_DEPTHS
    if not nearest <= (median := np.median(view.depth[valid])) <= farthest:
        return f"the median depth is {median:.4g} m, so the depth unit is probably wrong"
    if on_robot and np.allclose(view.camera_to_base, np.eye(4)):
        return "the pose is missing: it is the identity"
    if on_robot and _level_share(view) < 0.03 and _level_share(invert(view)) > 0.25:
        return "the pose looks inverted: only its inverse makes the table level"
    return None


def _diagnose(
    first: str, second: str, views: Mapping[str, View], share: float, invert: Repair
) -> tuple[str, str]:
    """Tries the usual mistakes, to see whether undoing one makes the cameras agree."""
    repairs: dict[str, Repair] = {"the pose looks inverted": invert}
    for factor in _UNIT_ERRORS:
        repairs[f"the depth unit is wrong by a factor of {factor:g}"] = functools.partial(
            _scaled, factor=factor
        )
    trials = []
    for (fault, repair), names in itertools.product(repairs.items(), ([first], [second], [first, second])):
        after = _conflict(
            *(repair(views[name]) if name in names else views[name] for name in (first, second))
        )
        if after is not None and after < _AGREE:
            trials.append(
                (after, " and ".join(names), f"{fault}: undoing that makes {first} and {second} agree")
            )
    if trials:
        return min(trials)[1:]
    return f"{first} and {second}", f"their pointmaps disagree on {share:.0%} of what both see"


def _conflict(a: View, b: View) -> float | None:
    """Of one camera's points that the other could confirm, the share that floats in space it sees through."""
    shares = []
    for seer, witness in ((a, b), (b, a)):
        assert witness.depth is not None
        points, valid = seer.pointmap(_GRID)
        pixels, depth = witness.project(points[valid])
        inside = (depth > 0) & (pixels >= 0).all(axis=1) & (pixels < witness.depth.shape[::-1]).all(axis=1)
        measured = witness.depth[tuple(pixels[inside].astype(int).T[::-1])]
        gap, allowed = (measured - depth[inside])[measured > 0], 0.02 + 0.03 * measured[measured > 0]
        unhidden = gap > -allowed
        if unhidden.sum() >= _LEAST_OVERLAP:
            shares.append(float((gap > allowed)[unhidden].mean()))
        elif (
            len(gap) >= 10 * _LEAST_OVERLAP
        ):  # So much lies behind what the witness sees that none of it is real.
            shares.append(1.0)
    return max(shares, default=None)


def _level_share(view: View) -> float:
    """How much of what the camera sees is level and below it."""
    points, valid = view.pointmap(_GRID)
    normals = np.cross(points[2:, :-2] - points[:-2, :-2], points[:-2, 2:] - points[:-2, :-2])
    level = np.abs(normals[..., 2]) > np.cos(np.radians(12)) * np.linalg.norm(normals, axis=-1)
    assert view.camera_to_base is not None
    below = points[:-2, :-2, 2] < view.camera_to_base[2, 3]
    return float(
        (level & below & valid[2:, :-2] & valid[:-2, :-2] & valid[:-2, 2:]).sum() / max(valid.sum(), 1)
    )


def _inverted(view: View, world_to_base: Pose) -> View:
    """The pose that a dataset stores, and may have backwards, is the one in the world."""
    assert view.camera_to_base is not None
    return dataclasses.replace(
        view, camera_to_base=world_to_base @ invert_pose(view.camera_to_base) @ world_to_base
    )


def _scaled(view: View, factor: float) -> View:
    assert view.depth is not None
    return dataclasses.replace(view, depth=view.depth * factor)
