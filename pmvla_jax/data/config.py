"""The `data` section of a recipe."""

import dataclasses
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

Share = Annotated[float, Field(ge=0, le=1)]


@dataclasses.dataclass(frozen=True)
class SourceConfig:
    path: str = "."  # Under `root`: a dataset, or a folder of them.
    depth_path: str | None = None  # The authors' paired depth data, laid out like `path`.
    robot: str | None = None  # For LeRobot data: a built-in robot's name, or a robot file.
    weight: NonNegativeFloat = 1.0  # Of each dataset found.
    questions: tuple[str, ...] = ()  # The kinds to ask about scenes; empty means all.


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """For episodes that train. Questions are left alone, since their answers describe the true views."""

    colour: Share = 0.0  # Brightness, contrast and saturation each change by up to this share.
    depth_noise: Share = 0.0  # Each pixel's deviation, as a share of its depth.
    pose_metres: NonNegativeFloat = 0.0  # Deviations of a camera's pose, along and about each of its axes.
    pose_degrees: NonNegativeFloat = 0.0
    lost_camera: Share = 0.0  # Each one's chance to show black and no points.


@dataclasses.dataclass(frozen=True)
class DataConfig:
    root: str | None = None  # A folder, a gs:// address or a hub id.
    sources: dict[str, SourceConfig] = dataclasses.field(default_factory=lambda: {"all": SourceConfig()})
    robot: str | None = None  # For the sources that name none.
    # Hub ids by path. If `root` is one of them, each path comes from its own repository.
    repositories: dict[str, str] = dataclasses.field(default_factory=dict)

    question_share: Share = 0.25  # Of the examples, when there are both scenes and episodes.
    size_exponent: float = 0.43  # A dataset's weight is multiplied by its size to this power.
    sampling: Literal["frames", "episodes"] = "frames"  # Which of them are equally likely.
    episode_share: Annotated[float, Field(gt=0, le=1)] = 1.0  # Of each instruction's episodes, to train on.
    count_filled_steps: bool = False  # Whether the flow loss sees a chunk's steps past the episode's end.
    # "pooled"; "mixture", the authors' merge by weight; "inherit", from `init_from`; or a statistics file.
    statistics: str = "pooled"
    held_out_every: NonNegativeInt = 0  # Every n-th episode and scene is kept from training; 0 keeps none.
    augment: Augmentation | None = None

    examples_per_row: PositiveInt = 1  # Above 1 rows are packed, and hold this many on average.
    row_tokens: PositiveInt | None = None  # Measured on the data if absent.
    workers: NonNegativeInt | None = None  # Loader processes a host; by default as the cores allow.
