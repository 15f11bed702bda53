"""A robot file: which columns and videos of a dataset hold its state, actions, depth and cameras."""

import dataclasses
from typing import Literal

from etils import epath
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from pmvla_jax.errors import InputError, blaming, unknown
from pmvla_jax.formats.calibration import Calibration, read_lens, read_pose
from pmvla_jax.formats.documents import parse_strictly, read_typed_yaml
from pmvla_jax.formats.embodiment import LIBERO, ROBOCASA, Camera, Embodiment, Group, Scaling
from pmvla_jax.geometry.rotations import FORM_SIZES, RotationForm

Row = tuple[float, float, float, float]
_STATE_CLIP = 10.0  # Deviations. Without it, noise in a nearly constant entry would grow without bound.


@dataclasses.dataclass(frozen=True)
class Field:
    """The entries from `entries[0]` up to `entries[1]` of a column, times `scale`, plus `offset`."""

    column: str
    entries: tuple[NonNegativeInt, PositiveInt]
    rotation: RotationForm | None = None  # The network sees any rotation as r6.
    scale: float = 1.0
    offset: float = 0.0
    relative_to: str | None = None  # For an action: the state group that is subtracted, in base axes.
    past_end: Literal["hold", "zero"] = "hold"  # A relative action stays still either way.
    scaling: Scaling | None = None  # By default, quantiles for actions and mean and deviation for the state.
    paired: bool = False  # The column is in the paired depth dataset.

    def __post_init__(self) -> None:
        size = self.entries[1] - self.entries[0]
        if not self.scale:
            raise InputError("scale cannot be 0.")
        if size < 1 or (self.rotation and size != FORM_SIZES[self.rotation]):
            raise InputError(
                f"entries {list(self.entries)} are {size} numbers: wrong for {self.rotation or 'a group'}."
            )

    @property
    def size(self) -> int:
        return 6 if self.rotation else self.entries[1] - self.entries[0]


@dataclasses.dataclass(frozen=True)
class PoseFields:
    position: Field
    rotation: Field

    def __post_init__(self) -> None:
        if self.position.size != 3 or not self.rotation.rotation:
            raise InputError("a pose needs 3 position entries, and a rotation that names its form.")


@dataclasses.dataclass(frozen=True)
class CameraStreams:
    video: str
    depth: str | None = None
    depth_scale: PositiveFloat | None = None  # Stored units a metre, unless the dataset records its own.
    intrinsics: Row | None = None  # fx, fy, cx, cy, in pixels of the depth image.
    intrinsics_from: Field | None = None
    image_size: tuple[PositiveInt, PositiveInt] | None = (
        None  # Width and height, if they are for another size.
    )
    distortion: tuple[float, ...] | None = None
    fisheye: bool = False
    # From the camera, in OpenCV axes, to what it is fixed to: `moves_with`, or else the world.
    pose: tuple[Row, Row, Row, Row] | None = None
    moves_with: PoseFields | None = None
    calibration: Calibration | None = None  # Files that fill in the lens and the pose.

    @property
    def is_calibrated(self) -> bool:
        return bool((self.intrinsics or self.intrinsics_from) and (self.pose or self.moves_with))


@dataclasses.dataclass(frozen=True)
class Robot:
    name: str
    cameras: dict[str, CameraStreams]
    state: dict[str, Field]
    action: dict[str, Field]
    base: PoseFields | None = None  # From the base to the world, if those differ.
    task_column: str = "task_index"
    stride: PositiveInt = 1  # Takes every n-th frame.
    depth_range: tuple[float, float] | None = (0.05, 6.5)

    def __post_init__(self) -> None:
        for name, field in self.action.items():
            if field.relative_to and field.relative_to not in self.state:
                raise unknown("state group", field.relative_to, self.state)
            origin = self.state.get(field.relative_to or "", field)
            if (origin.size, bool(origin.rotation)) != (field.size, bool(field.rotation)):
                raise InputError(
                    f"action {name} and state {field.relative_to} are not the same kind of thing."
                )

    @property
    def embodiment(self) -> Embodiment:
        def meaning(field: Field) -> str:
            relative = field.relative_to and f"relative to the state's {field.relative_to}, in base axes"
            return ", ".join(filter(None, [field.rotation and "r6", relative]))

        return Embodiment(
            name=self.name,
            cameras=tuple(map(Camera, self.cameras)),
            state=tuple(
                Group(n, f.size, f.scaling or "mean_std", meaning(f), _STATE_CLIP)
                for n, f in self.state.items()
            ),
            action=tuple(
                Group(n, f.size, f.scaling or "quantile", meaning(f)) for n, f in self.action.items()
            ),
            depth_range=self.depth_range,
        )


def franka(
    name: str,
    cameras: dict[str, CameraStreams],
    state: tuple[Field, ...],
    action: tuple[Field, ...],
    stride: int = 1,
) -> Robot:
    """Our pretraining layout: position, rotation, gripper and joints, with relative pose commands."""
    position, rotation, gripper = action
    return Robot(
        name,
        cameras,
        dict(zip(("position", "rotation", "gripper", "joints"), state, strict=True)),
        {
            "position": dataclasses.replace(position, relative_to="position"),
            "rotation": dataclasses.replace(rotation, relative_to="rotation"),
            "gripper": gripper,
        },
        stride=stride,
    )


# The columns of InternData-M1's public sample. Its Robotiq knuckle closes at a quarter of pi.
INTERNDATA_M1 = franka(
    "interndata_m1",
    {name: CameraStreams(f"video.{name}") for name in ("base_view", "base_view_2", "ego_view")},
    (
        Field("state.eef_position", (0, 3)),
        Field("state.eef_quaternion", (0, 4), "quaternion_wxyz"),
        Field("state.gripper_width", (0, 1), scale=1 / 0.7854),
        Field("state.joints", (0, 7)),
    ),
    (
        Field("action.eef_position", (0, 3)),
        Field("action.eef_quaternion", (0, 4), "quaternion_wxyz"),
        Field("action.gripper_close", (0, 1), scale=0.5, offset=0.5),
    ),
    stride=2,
)

# An embodiment alone is enough where the dataset's `modality.json` says where its groups are.
BUILT_IN: dict[str, Robot | Embodiment] = {
    "libero": LIBERO,
    "robocasa": ROBOCASA,
    "interndata-m1": INTERNDATA_M1,
}


def find_robot(source: str) -> Robot | Embodiment:
    """A built-in robot by name, or one described in a YAML file."""
    if source in BUILT_IN:
        return BUILT_IN[source]
    path = epath.Path(source)
    if not path.exists():
        raise unknown("robot or robot file", source, BUILT_IN)
    document = read_typed_yaml(path)
    with blaming(path):
        robot = parse_strictly(Robot, document)
    cameras = {}
    for name, streams in robot.cameras.items():
        with blaming(f"{path}, camera {name}"):
            cameras[name] = _calibrated(streams, path.parent)
    return dataclasses.replace(robot, cameras=cameras)


def _calibrated(streams: CameraStreams, folder: epath.Path) -> CameraStreams:
    """With the numbers in place of their files, so that a dataset's fingerprint follows the numbers."""
    if not (files := streams.calibration):
        return streams
    if (files.lens and (streams.intrinsics or streams.intrinsics_from)) or (files.pose and streams.pose):
        raise InputError("its lens or its pose is given twice, as a file and as numbers.")
    fields = read_lens(folder / files.lens, files) if files.lens else {}
    if files.pose:
        pose = read_pose(folder / files.pose, files, carried=streams.moves_with is not None)
        fields["pose"] = tuple(map(tuple, pose.tolist()))
    streams = dataclasses.replace(streams, calibration=None, **fields)
    if not streams.is_calibrated:
        raise InputError("its calibration needs both a lens and a pose.")
    return streams
