"""Everything that travels with a model's weights."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from pmvla_jax.errors import InputError, unknown
from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.statistics import Statistics


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """How a camera's picture reaches the canvas that the towers see. Sizes are (height, width)."""

    canvas: tuple[int, int] = (256, 256)
    fit: Literal["stretch", "pad"] = "stretch"
    # The authors' RGB passes through 224 x 224 on its way, and their weights expect that blur.
    via: tuple[int, int] | None = None
    # What the second encoder sees: points in the base's or the camera's frame; each pixel's ray as (x/z, y/z)
    # with its depth; depth three times over; the picture again; or nothing.
    geometry: Literal["base", "camera", "depth_ray", "depth", "rgb", "none"] = "base"


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    template: str = "Task: {instruction} Mode: <end_effector>"
    origin_tag: str = " Pointmap_origin: <robot>"
    normalise: bool = True
    thinking: bool | None = (
        False  # Whether the think block is left open. None is the chat template's default.
    )


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    images: ImageFormat
    prompt: PromptFormat
    qwen_files: Mapping[str, bytes] = dataclasses.field(repr=False)
    embodiments: Mapping[str, Embodiment] = dataclasses.field(default_factory=dict)
    statistics: Mapping[str, Statistics] = dataclasses.field(default_factory=dict)
    fast_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False)
    token_horizon: int | None = None  # How many steps its action tokens describe.

    def __post_init__(self) -> None:
        side = self.architecture.vision.token_side
        if any(length <= 0 or length % side for length in self.images.canvas):
            raise InputError(
                f"The canvas {self.images.canvas} has to be a multiple of {side} pixels each way."
            )

    def embodiment(self, name: str | None = None) -> Embodiment:
        """The named robot, or the only one."""
        if not self.embodiments:
            raise InputError(
                "This checkpoint does not say which robot it drives or how its actions are scaled. "
                "Fine-tune it first, or call `predict`, which works in normalised units."
            )
        if name is None and len(self.embodiments) > 1:
            raise InputError(f"This model drives several robots. Name one of: {', '.join(self.embodiments)}.")
        if name is not None and name not in self.embodiments:
            raise unknown("embodiment", name, self.embodiments)
        return self.embodiments[name or next(iter(self.embodiments))]
