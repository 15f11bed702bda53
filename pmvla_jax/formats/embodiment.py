"""A robot as data: its cameras, and the groups that make up its state and its actions."""

import dataclasses
from typing import Literal

from pmvla_jax.errors import InputError

Scaling = Literal["min_max", "mean_std", "quantile"]


@dataclasses.dataclass(frozen=True)
class Group:
    """Consecutive entries of a state or action vector. `name` is its key in a dataset's `modality.json`."""

    name: str
    size: int
    scaling: Scaling
    meaning: str = ""  # Unit, frame and sign, for people.
    clip: float | None = None  # A bound on the scaled values. Quantile scaling always clips at 1.
    used: bool = True  # Whether the network sees it.
    command_radians: float | None = None  # For an r6 that a controller takes as a rotation vector: its unit.


@dataclasses.dataclass(frozen=True)
class Camera:
    name: str  # Its `video` key in `modality.json`.
    depth: str | None = None  # Its `depth` key there, if that differs.


@dataclasses.dataclass(frozen=True)
class Embodiment:
    """The used groups fill the network's slots in order. Slots beyond them are zero, and masked."""

    name: str  # Its key in `dataset_statistics.json`.
    cameras: tuple[Camera, ...]
    state: tuple[Group, ...]
    action: tuple[Group, ...]
    depth_range: tuple[float, float] | None = None  # Metres. Observed depth outside it is invalid.

    def __post_init__(self) -> None:
        for kind in ("cameras", "state", "action"):
            names = [part.name for part in getattr(self, kind)]
            if not names or len(set(names)) < len(names):
                raise InputError(
                    f"Embodiment {self.name!r} needs distinct names for its {kind}; got {names}."
                )
        if not all(group.used for group in self.action):
            raise InputError(f"Embodiment {self.name!r}: every action group has to be predicted.")

    @property
    def state_dim(self) -> int:
        return sum(group.size for group in self.state)

    @property
    def used_state_dim(self) -> int:
        return sum(group.size for group in self.state if group.used)

    @property
    def action_dim(self) -> int:
        return sum(group.size for group in self.action)


def dimension_names(groups: tuple[Group, ...]) -> list[str]:
    return [f"{group.name}[{index}]" for group in groups for index in range(group.size)]


def _arm_state(frame: str) -> tuple[Group, ...]:
    return (
        Group("end_effector_position_relative", 3, "mean_std", f"metres, {frame} frame"),
        Group("end_effector_rotation_relative", 6, "mean_std", f"r6, {frame} frame"),
        Group("gripper_qpos", 2, "mean_std", "finger joints, metres"),
    )


def _arm_action(gripper: str) -> tuple[Group, ...]:
    return (
        Group("end_effector_position", 3, "min_max", "controller command; 1 is 0.05 m"),
        Group("end_effector_rotation", 6, "min_max", "r6 of the commanded turn", command_radians=0.5),
        Group("gripper_close", 1, "min_max", gripper),
    )


LIBERO = Embodiment(
    name="franka",
    cameras=(Camera("primary_image", depth="agentview"), Camera("wrist_image", depth="wrist")),
    state=_arm_state("world"),
    action=_arm_action("1 is open, despite the name"),
)

ROBOCASA = Embodiment(
    name="new_embodiment",
    cameras=(Camera("robot0_agentview_left"), Camera("robot0_agentview_right"), Camera("robot0_eye_in_hand")),
    state=(
        Group("base_position", 3, "mean_std", "metres, world frame", used=False),
        Group("base_rotation", 4, "mean_std", "quaternion xyzw, world frame", used=False),
        *_arm_state("base"),
    ),
    action=(
        *_arm_action("1 is closed"),
        Group("base_motion", 4, "min_max", "base 3, torso 1"),
        Group("control_mode", 1, "min_max", "1 moves the base"),
    ),
    depth_range=(0.05, 6.5),
)

# The authors' checkpoints name their robot only through `data_mix`.
BY_DATA_MIX = {"libero_r6_pointmap": LIBERO, "robocasa_kitchen_mg300_r6_pointmap": ROBOCASA}
