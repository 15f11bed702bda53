"""The sizes of a network."""

import dataclasses
from typing import Literal

from pmvla_jax.errors import InputError

LayerType = Literal["linear_attention", "full_attention"]
LAYER_GROUP: tuple[LayerType, ...] = (
    "linear_attention",
    "linear_attention",
    "linear_attention",
    "full_attention",
)


@dataclasses.dataclass(frozen=True)
class TextArchitecture:
    width: int
    mlp_width: int
    layer_types: tuple[LayerType, ...]
    heads: int
    key_value_heads: int
    delta_key_heads: int
    delta_value_heads: int
    head_size: int = 256
    delta_key_size: int = 128
    delta_value_size: int = 128
    convolution_width: int = 4
    rotary_fraction: float = 0.25
    rotary_base: float = 1e7
    rotary_sections: tuple[int, int, int] = (11, 11, 10)
    vocabulary: int = 250_368
    norm_epsilon: float = 1e-6

    @property
    def depth(self) -> int:
        return len(self.layer_types)

    @property
    def group(self) -> tuple[LayerType, ...]:
        """The layers that repeat: the first four, or all of them if the rest do not follow their pattern."""
        first = self.layer_types[:4]
        return first if self.layer_types == first * (self.depth // 4) else self.layer_types

    @property
    def groups(self) -> int:
        return self.depth // len(self.group)

    @property
    def delta_sections(self) -> tuple[int, int, int]:
        """How many query, key and value channels belong to one key head."""
        values = self.delta_value_heads // self.delta_key_heads * self.delta_value_size
        return self.delta_key_size, self.delta_key_size, values


@dataclasses.dataclass(frozen=True)
class VisionArchitecture:
    width: int
    mlp_width: int
    depth: int
    heads: int
    patch: int = 16
    temporal_patch: int = 2
    merge: int = 2
    positions: int = 2304

    @property
    def token_side(self) -> int:
        """The side of the square of pixels that becomes one token."""
        return self.patch * self.merge


@dataclasses.dataclass(frozen=True)
class ExpertArchitecture:
    """The flow-matching expert. It has one block for each language layer."""

    action_dim: int
    state_dim: int
    horizon: int
    width: int = 1024
    head_size: int = 64
    add_positions: bool = True
    positions: int = 1024
    dropout: float = 0.2
    final_dropout: bool = True
    euler_steps: int = 4
    time_buckets: int = 1000
    time_alpha: float = 1.5
    time_beta: float = 1.0
    time_limit: float = 0.999
    unused_outputs: int = 26  # Rows of a stored tensor that nothing reads.

    def __post_init__(self) -> None:
        if self.width % self.head_size:
            raise InputError(
                f"The expert's width {self.width} is no multiple of its head size {self.head_size}."
            )

    @property
    def heads(self) -> int:
        return self.width // self.head_size


@dataclasses.dataclass(frozen=True)
class EncoderArchitecture:
    """A second encoder that is not shaped like the RGB tower. A linear one has no sizes."""

    kind: Literal["linear", "siglip2", "dinov3"]
    width: int = 0
    mlp_width: int = 0
    depth: int = 0
    heads: int = 0
    patch: int = 0
    epsilon: float = 1e-6
    positions: int = 0  # SigLIP2's learned ones.
    registers: int = 0  # DINOv3's.
    rotary_base: float = 100.0


# The authors fix these two widths, whatever the expert's own is.
CODER_WIDTH = 1024
TIME_FEATURES = 256


@dataclasses.dataclass(frozen=True)
class Architecture:
    text: TextArchitecture
    vision: VisionArchitecture
    expert: ExpertArchitecture | None = None  # Stage 1 has none.
    encoder: EncoderArchitecture | None = None  # In the pointmap tower's place.


_LARGE_TOWER = VisionArchitecture(width=1024, mlp_width=4096, depth=24, heads=16)
SIZES = {
    "0.8B": Architecture(
        TextArchitecture(1024, 3584, LAYER_GROUP * 6, 8, 2, 16, 16),
        VisionArchitecture(width=768, mlp_width=3072, depth=12, heads=12),
    ),
    "2B": Architecture(TextArchitecture(2048, 6144, LAYER_GROUP * 6, 8, 2, 16, 16), _LARGE_TOWER),
    "4B": Architecture(TextArchitecture(2560, 9216, LAYER_GROUP * 8, 16, 4, 16, 32), _LARGE_TOWER),
}
