"""A recipe: the typed form of a file in `configs/`. `docs/training.md` lists the keys."""

import dataclasses
import runpy
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pmvla_jax.data.config import DataConfig, Share
from pmvla_jax.errors import InputError, blaming, unknown
from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.formats.documents import parse_strictly
from pmvla_jax.formats.model_spec import ImageFormat, PromptFormat
from pmvla_jax.model.execution import Remat
from pmvla_jax.ops.op import KERNEL_NAMES, KernelName

Decay = Annotated[float, Field(ge=0, lt=1)]
Part = Literal["rgb_tower", "pointmap_tower", "backbone", "expert"]


@dataclasses.dataclass(frozen=True)
class ExpertConfig:
    # Slots in the network; by default, as many as the widest robot in the data has.
    action_dim: PositiveInt | None = None
    state_dim: PositiveInt | None = None
    # For a fresh expert. One from `init_from` keeps its own.
    width: PositiveInt = 1024
    head_size: PositiveInt = 64
    dropout: Decay = 0.2


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    horizon: PositiveInt = 16
    expert: ExpertConfig | None = None
    # A FAST vocabulary by folder or hub id, "fit", or "inherit". Without one, actions have no token loss.
    action_tokens: str | None = None
    fitted_action_tokens: PositiveInt = 2048
    fresh: tuple[Literal["expert", "head"], ...] = ()  # What may start from random values.
    # For ablations, in place of the starting pointmap tower: "random", "linear", or a SigLIP2 or DINOv3.
    second_encoder: str | None = None
    images: ImageFormat | None = None  # By default, those of `init_from`.
    prompt: PromptFormat | None = None
    architecture: Architecture | None = None  # Only without `init_from`: random weights, a fitted tokenizer.


@dataclasses.dataclass(frozen=True)
class LossConfig:
    token_weight: NonNegativeFloat = 1.0
    flow_weight: NonNegativeFloat = 1.0
    noise_levels: PositiveInt = 8  # For each example.
    expert_gradient: Share = 1.0  # How much of it reaches the backbone; 0 insulates the backbone.


@dataclasses.dataclass(frozen=True)
class Rates:
    """Peak learning rates. Zero freezes a part."""

    rgb_tower: NonNegativeFloat = 1e-5
    pointmap_tower: NonNegativeFloat = 1e-5
    backbone: NonNegativeFloat = 1e-5
    expert: NonNegativeFloat = 1e-4  # With its projections.


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    rates: Rates = Rates()
    kind: Literal["adamw", "adafactor", "muon"] = (
        "adamw"  # Adafactor keeps almost no state; Muon is for small models.
    )
    warmup_share: Share = 0.05
    final_share: Share = 0.01  # Of the peak rate, where the cosine ends.
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 1e-5
    clip_norm: PositiveFloat = 1.0
    ema_decay: Decay | None = None
    most_skipped: PositiveInt = 5  # This many non-finite steps in a row stop the run.


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    rank: Annotated[int, Field(gt=0, le=1024)] = 32
    parts: tuple[Part, ...] = typing.get_args(Part)  # Their adapters train in place of their weights.


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    replica: PositiveInt | None = None  # By default, one for each TPU slice or group of GPU hosts.
    fsdp: PositiveInt | None = None  # By default, all devices that are left.
    tensor: PositiveInt | None = None  # By default 1, or up to 4 when there are more devices than rows.


@dataclasses.dataclass(frozen=True)
class Recipe:
    steps: PositiveInt
    batch_size: PositiveInt  # Examples a step, over all devices.
    init_from: str | None = None
    seed: NonNegativeInt = 0
    model: ModelConfig = ModelConfig()
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    dtype: Literal["bfloat16", "float32"] = "bfloat16"

    mesh: MeshConfig = MeshConfig()
    accumulation: PositiveInt | None = None  # Micro-batches per step.
    device_tokens: PositiveInt | None = None  # The maximum for one device in one micro-batch.
    # Where these two and `accumulation` are None, `list_executions` chooses them.
    remat: Remat | None = None
    unroll: bool | None = None  # Whether the layers are unrolled instead of scanned.
    kernels: bool | tuple[KernelName, ...] = True  # The library kernels that ops may use.
    deterministic: bool = False  # Whether a GPU avoids atomic additions, whose order varies.
    xla_options: dict[str, bool | int | str] = dataclasses.field(default_factory=dict)

    log_every: PositiveInt = 50
    checkpoint_every: PositiveInt = 1000
    keep_checkpoints: PositiveInt = 3
    held_out_every: PositiveInt = 1000  # Steps between scores on `data.held_out_every`'s examples.
    held_out_batches: PositiveInt = 4
    held_out_questions: NonNegativeInt = 64
    profile_at: PositiveInt | None = None  # Traces three steps from this one.
    wandb_project: str | None = None

    def __post_init__(self) -> None:
        if self.batch_size % self.data.examples_per_row:
            raise InputError(f"batch_size {self.batch_size} has to be a multiple of data.examples_per_row.")
        if self.adapted_parts and not self.init_from:
            raise InputError("lora adapts trained weights, so it needs init_from.")
        for part, fresh in (
            ("expert", "expert" in self.model.fresh),
            ("pointmap_tower", self.model.second_encoder),
        ):
            if fresh and part in self.adapted_parts:
                raise InputError(f"A new {part} has to train in full. Leave it out of lora.parts.")

    @property
    def adapted_parts(self) -> list[str]:
        return [part for part in self.lora.parts if getattr(self.optimizer.rates, part)] if self.lora else []

    @property
    def kernel_names(self) -> tuple[KernelName, ...]:
        """The library kernels that `kernels` allows."""
        return KERNEL_NAMES if self.kernels is True else self.kernels or ()

    @property
    def rows(self) -> int:
        return self.batch_size // self.data.examples_per_row


def shipped_recipes() -> dict[str, Path]:
    folder = Path(__file__).parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_recipe(source: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Reads a file or a shipped recipe. `name:variant` passes `variant` to its `get_config`.

    `overrides` are by dotted key. Text is converted to the key's type, and `None` clears a value.
    """
    name, _, variant = source.partition(":")
    path = Path(name) if Path(name).is_file() else shipped_recipes().get(name)
    if path is None:
        raise unknown("recipe", name, shipped_recipes())
    with blaming(path, SyntaxError, KeyError):
        config = runpy.run_path(str(path))["get_config"](*filter(None, [variant])).to_dict()
    for key, value in (overrides or {}).items():
        *sections, last = key.split(".")
        section = config
        for part in sections:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[last] = _typed(key, value)
    return parse_strictly(Recipe, config)


def _typed(key: str, value: Any) -> Any:
    """Numbers and booleans stay text here: the key's own type decides what they are."""
    if not isinstance(value, str):
        return value
    if value in ("None", "null"):
        return None
    if value[:1] + value[-1:] in ("[]", "()"):
        with blaming(f"--config.{key}", yaml.YAMLError):
            return yaml.safe_load(f"[{value[1:-1]}]")
    return value
