"""A camera's lens and pose, as OpenCV and ROS tools save them. What a file leaves open is asked for."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from etils import epath
from pydantic import PositiveFloat, PositiveInt

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.calibration_files import numbers, read_entries
from pmvla_jax.formats.documents import parse
from pmvla_jax.geometry.cameras import Pose, invert_pose, pose_matrix
from pmvla_jax.geometry.lenses import FISHEYE_COUNTS, STANDARD_COUNTS
from pmvla_jax.geometry.rotations import FORM_SIZES, RotationForm, to_matrix

Direction = Literal["from_camera", "to_camera"]

# Patterns over names in lower case, without underscores.
_TOWARDS = r"([a-z]+(2|to)[a-z]+)?"
_ROTATION = rf"(r|rvec|rotation(matrix|vector)?|(q|quat|quaternion|orientation)(xyzw|wxyz)?){_TOWARDS}"
_POSITION = rf"(t|tvec|translation(vector)?|position){_TOWARDS}"
_MATRIX = r"[th]([a-z]*cam[a-z0-9]*)?|pose|matrix|extrinsics?|transform(ation)?(matrix)?|[a-z]+(2|to)[a-z]+"
_ROS_MODELS = {"plumb_bob": "standard", "rational_polynomial": "standard", "equidistant": "fisheye"}
_OPTICAL_TO_BODY = pose_matrix(np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]), np.zeros(3))
_FARTHEST_FIXED, _FARTHEST_CARRIED = 20, 1  # Metres. Beyond them the unit is surely another.


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Files, beside the robot file, and what they may leave unsaid."""

    lens: str | None = None
    pose: str | None = None
    model: Literal["standard", "fisheye", "rectified"] | None = None
    image_size: tuple[PositiveInt, PositiveInt] | None = None  # Width and height.
    direction: Direction | None = None
    rotation: RotationForm | None = None
    axes: Literal["optical", "body"] | None = None
    units_a_metre: PositiveFloat = 1.0


def read_lens(path: epath.Path, settings: Calibration) -> dict[str, Any]:
    """As fields of a robot file's camera."""
    entries = read_entries(path)
    with blaming(path):
        rectified = settings.model == "rectified" and _find(entries, "projectionmatrix|p")
        name = rectified or _find(entries, "cameramatrix|intrinsics?(matrix)?|k|mtx", "camera_matrix")
        matrix = numbers(str(name), entries[str(name)])
        matrix = matrix.reshape(3, 4)[:, :3].ravel() if len(matrix) == 12 else matrix
        if (
            len(matrix) != 9
            or matrix[[1, 3, 6, 7, 8]].tolist() != [0, 0, 0, 0, 1]
            or not matrix[[0, 4]].all()
        ):
            raise InputError(f"{name} has to be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]].")
        # OpenCV and ROS centre the first pixel at 0, and we at a half.
        intrinsics = matrix[[0, 4, 2, 5]] + (0, 0, 0.5, 0.5)
        fields = {"intrinsics": tuple(intrinsics.tolist()), "image_size": _image_size(entries, settings)}
        return fields if settings.model == "rectified" else fields | _distortion(entries, settings)


def read_pose(path: epath.Path, settings: Calibration, *, carried: bool) -> Pose:
    """From the camera, in OpenCV's axes, to what it is fixed to. `carried` is whether that moves."""
    entries = read_entries(path)
    with blaming(path, KeyError):
        for section in ("parameters", "header", "transform", "transformation", "pose"):
            if isinstance(inner := entries.get(section), Mapping) and "data" not in inner:
                entries = {key: value for key, value in entries.items() if key != section} | dict(inner)
        name, pose = _stored_pose(entries, settings)
        direction, frame = _named_direction(name, entries)
        if not (direction := settings.direction or direction):
            raise InputError(
                f"it does not say which way {name} goes. Set direction: from_camera if it takes the camera's "
                "points to the base or the gripper, or to_camera for the reverse, as solvePnP gives."
            )
        pose = pose if direction == "from_camera" else invert_pose(pose)
        pose[:3, 3] /= settings.units_a_metre
        _require_mounting(entries, pose, carried)
        if frame and "optical" not in frame and not settings.axes:
            raise InputError(
                f"the frame {frame!r} may have either kind of axes. "
                "Set axes: optical if its z looks forward, or body if its x does."
            )
        return pose @ _OPTICAL_TO_BODY if settings.axes == "body" else pose


def _find(entries: Mapping[str, Any], pattern: str, required: str = "") -> str | None:
    found = [key for key in entries if re.fullmatch(pattern, str(key).lower().replace("_", "")[:80])]
    if len(found) > 1:
        raise InputError(f"it has both {found[0]} and {found[1]}. Keep one.")
    if required and not found:
        raise InputError(f"it has no {required}, only {', '.join(map(str, entries))[:200]}.")
    return found[0] if found else None


def _image_size(entries: Mapping[str, Any], settings: Calibration) -> tuple[int, int]:
    names = [_find(entries, f"(image)?{side}") for side in ("width", "height")]
    if not (settings.image_size or all(names)):
        raise InputError("it does not say what size of picture it is for. Set image_size: [WIDTH, HEIGHT].")
    with blaming("its width and height"):
        return settings.image_size or parse(tuple[PositiveInt, PositiveInt], [entries[str(n)] for n in names])


def _distortion(entries: Mapping[str, Any], settings: Calibration) -> dict[str, Any]:
    name = _find(
        entries, "dist(ortion)?(coef(fs|ficients)?)?|d", "distortion_coefficients (or set model: rectified)"
    )
    coefficients = numbers(str(name), entries[str(name)])
    if len(coefficients) == 14 and not coefficients[12:].any():  # A sensor without tilt.
        coefficients = coefficients[:12]
    model: str | None = settings.model
    if not model and (named := entries.get("distortion_model")):
        if not (model := _ROS_MODELS.get(str(named))):
            raise InputError(f"its distortion_model is {named}. We know {', '.join(_ROS_MODELS)}.")
    elif not model and "fisheye_model" in entries:
        model = "fisheye" if parse(bool, entries["fisheye_model"]) else "standard"
    if not model and len(coefficients) == 4:
        raise InputError(f"the four numbers of {name} fit two models. Set model: standard or fisheye.")
    if model != "fisheye" and not coefficients.any():
        return {}
    if len(coefficients) not in (counts := FISHEYE_COUNTS if model == "fisheye" else STANDARD_COUNTS):
        raise InputError(f"{name} has {len(coefficients)} numbers, not {' or '.join(map(str, counts))}.")
    return {"distortion": tuple(coefficients.tolist()), "fisheye": model == "fisheye"}


def _stored_pose(entries: dict[str, Any], settings: Calibration) -> tuple[str, Pose]:
    if "qw" in entries:
        entries = {"translation": entries, "quaternion_xyzw": [entries[f"q{key}"] for key in "xyzw"]}
    if not (name := _find(entries, _ROTATION)):
        name = str(_find(entries, _MATRIX, "pose"))
        if len(matrix := numbers(name, entries[name])) != 16 or matrix[12:].tolist() != [0, 0, 0, 1]:
            raise InputError(f"{name} has to be a 4 x 4 matrix whose last row is 0, 0, 0, 1.")
        return name, pose_matrix(
            _rotation(name, matrix.reshape(4, 4)[:3, :3].ravel(), "matrix"), matrix[3:12:4]
        )

    where = str(_find(entries, _POSITION, "translation"))
    (position, _), (values, labelled) = (
        _vector(where, entries[where], "xyz"),
        _vector(name, entries[name], "xyzw"),
    )
    if len(position) != 3:
        raise InputError(f"{where} has {len(position)} numbers, not 3.")
    form = "quaternion_xyzw" if labelled else settings.rotation or _named_form(name, len(values))
    return name, pose_matrix(_rotation(name, values, form), position)


def _vector(name: str, entry: Any, labels: str) -> tuple[np.ndarray, bool]:
    """Its numbers, and whether each had a label."""
    labelled = isinstance(entry, Mapping) and "x" in entry
    return numbers(name, [entry[label] for label in labels] if labelled else entry), labelled


def _named_form(name: str, count: int) -> RotationForm:
    if count == 4 and not re.search("xyzw|wxyz", name.lower()):
        raise InputError(
            f"it does not say in which order the quaternion {name} is. "
            "Set rotation: quaternion_xyzw, as ROS and SciPy have it, or quaternion_wxyz."
        )
    if count == 3 and "vec" not in name.lower():
        raise InputError(
            f"{name} may be angles or an axis. Set rotation: rotation_vector, euler_xyz or euler_xyz_degrees."
        )
    if count == 4:
        return "quaternion_xyzw" if "xyzw" in name.lower() else "quaternion_wxyz"
    return "rotation_vector" if count == 3 else "matrix"


def _rotation(name: str, values: np.ndarray, form: RotationForm) -> np.ndarray:
    if len(values) != FORM_SIZES[form]:
        raise InputError(f"{name} has {len(values)} numbers, and a {form} has {FORM_SIZES[form]}.")
    if form.startswith("quaternion"):
        if abs((length := np.linalg.norm(values)) - 1) > 0.01:
            raise InputError(f"{name} is not a unit quaternion.")
        values = values / length
    matrix = to_matrix(values[None], form)[0]
    if np.abs(matrix @ matrix.T - np.eye(3)).max() > 0.01 or np.linalg.det(matrix) < 0:
        raise InputError(f"{name} does not hold a rotation.")
    return matrix


def _named_direction(name: str, entries: Mapping[str, Any]) -> tuple[Direction | None, str]:
    """As far as the file says, and the name of the camera's ROS frame if it has one."""
    if frame := entries.get("tracking_base_frame"):
        return "from_camera", str(frame)
    if "child_frame_id" in entries:
        # A ROS transform takes the child's points to the parent.
        source, target = str(entries["child_frame_id"]), str(entries["frame_id"])
    elif ends := re.fullmatch("(.+?)(?:2|to)(.+)", name.lower().replace("rotation", "")):
        source, target = ends.groups()
    else:
        return None, ""
    from_camera, to_camera = (bool(re.search("cam|optical", end.lower())) for end in (source, target))
    frame = "" if "child_frame_id" not in entries else target if to_camera and not from_camera else source
    return None if from_camera == to_camera else "from_camera" if from_camera else "to_camera", frame


def _require_mounting(entries: Mapping[str, Any], pose: Pose, carried: bool) -> None:
    said = entries.get("calibration_type", entries.get("eye_on_hand"))
    if said is not None and (str(said).lower() in ("eye_in_hand", "true")) != carried:
        advice = "fixed, so remove its" if carried else "on the hand, so give it the hand's pose as"
        raise InputError(f"it says that the camera is {advice} moves_with.")
    if (distance := np.linalg.norm(pose[:3, 3])) > (_FARTHEST_CARRIED if carried else _FARTHEST_FIXED):
        raise InputError(
            f"it puts the camera {distance:.4g} m from its mount. For millimetres, set units_a_metre: 1000."
        )
