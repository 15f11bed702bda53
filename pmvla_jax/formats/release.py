"""The files beside the weights, in the authors' layout. Run folders and exports both use it.

`config.yaml`, `dataset_statistics.json` and `base_vlm/` are theirs. `pmvla.json` and `action_tokenizer/`
hold what those cannot say, and the authors' code ignores them.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import yaml
from etils import epath

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats import qwen
from pmvla_jax.formats.architecture import EncoderArchitecture, ExpertArchitecture
from pmvla_jax.formats.documents import json_bytes, parse, read_json, read_yaml, write_atomically
from pmvla_jax.formats.embodiment import BY_DATA_MIX, Embodiment
from pmvla_jax.formats.model_spec import ImageFormat, ModelSpec, PromptFormat
from pmvla_jax.formats.statistics import Statistics

FORMAT_VERSION = 1
CONFIG, STATISTICS, EXTRAS = "config.yaml", "dataset_statistics.json", "pmvla.json"
RUN_RECORD = "run.json"  # Only a run folder has it.
HUB_FILES = ("*.safetensors", "*.json", "*.yaml", "*.jinja", "*.txt")
WEIGHTS, QWEN_FOLDER, FAST_FOLDER = "checkpoints", "base_vlm", "action_tokenizer"

# Our field, and its key under `action_model` or under that section's `diffusion_model_cfg`.
_HEAD_KEYS = {
    "action_dim": "action_dim",
    "state_dim": "state_dim",
    "horizon": "action_horizon",
    "euler_steps": "num_inference_timesteps",
    "add_positions": "add_pos_embed",
    "positions": "max_seq_len",
    "time_alpha": "noise_beta_alpha",
    "time_beta": "noise_beta_beta",
    "time_limit": "noise_s",
    "time_buckets": "num_timestep_buckets",
}
_BLOCK_KEYS = {
    "width": "action_dit_hidden_dim",
    "head_size": "attention_head_dim",
    "dropout": "dropout",
    "final_dropout": "final_dropout",
    "unused_outputs": "output_dim",
}
_FIXED_BLOCKS = {"interleave_self_attention": True, "norm_type": "ada_norm", "positional_embeddings": None}


@dataclasses.dataclass(frozen=True)
class _Extras:
    format_version: int
    has_expert: bool
    encoder: EncoderArchitecture | None
    images: ImageFormat
    embodiments: dict[str, Embodiment]
    token_horizon: int | None


def read_spec(folder: epath.Path) -> ModelSpec:
    config = read_yaml(folder / CONFIG)
    files = qwen.read_files(folder / QWEN_FOLDER)
    statistics = read_statistics(folder / STATISTICS)
    with blaming(folder / QWEN_FOLDER):
        architecture, limits = qwen.read_architecture(files), qwen.pixel_limits(files)
    with blaming(folder / CONFIG, KeyError, TypeError, AttributeError):
        framework, data = config["framework"], config["datasets"]["vla_data"] or {}
        expert = _read_expert(framework.get("action_model") or {}, architecture.text.width)
        spec = ModelSpec(
            architecture=dataclasses.replace(architecture, expert=expert),
            images=_read_images(data, architecture.vision.token_side, limits),
            prompt=PromptFormat(
                template=data.get("CoT_prompt") or "{instruction}",
                origin_tag=data.get("pointmap_origin_tag") or "",
                normalise=bool(data.get("instruction_normalize")),
                thinking=(framework.get("qwenvl") or {}).get("enable_thinking"),
            ),
            qwen_files=files,
            embodiments=_read_embodiments(data.get("data_mix"), statistics, expert),
            statistics=statistics,
        )
    return _with_extras(spec, folder) if (folder / EXTRAS).exists() else spec


def read_statistics(path: epath.Path) -> dict[str, Statistics]:
    document = read_json(path)
    with blaming(path):
        return parse(dict[str, Statistics], document)


def statistics_bytes(statistics: Mapping[str, Statistics]) -> bytes:
    document = {name: dataclasses.asdict(entry) for name, entry in statistics.items()}
    for entry in document.values():
        entry["action"]["mask"] = [True] * len(entry["action"]["mean"])
    return json_bytes(document)


def write_spec(spec: ModelSpec, folder: epath.Path) -> None:
    has_expert = spec.architecture.expert is not None
    extras = _Extras(
        FORMAT_VERSION,
        has_expert,
        spec.architecture.encoder,
        spec.images,
        dict(spec.embodiments),
        spec.token_horizon,
    )
    files = {
        **{f"{QWEN_FOLDER}/{name}": content for name, content in spec.qwen_files.items()},
        **{f"{FAST_FOLDER}/{name}": content for name, content in spec.fast_files.items()},
        STATISTICS: statistics_bytes(spec.statistics),
        EXTRAS: json_bytes(extras),
        CONFIG: yaml.safe_dump(_config(spec), sort_keys=False).encode(),
    }
    for name, content in files.items():
        write_atomically(folder / name, content)


def processed_size(size: tuple[int, int], side: int, limits: tuple[int, int]) -> tuple[int, int]:
    """The size that Qwen's image processor picks: whole tokens, with an area within `limits`."""
    height, width = (round(length / side) * side for length in size)
    if limits[0] <= height * width <= limits[1]:
        return height, width
    limit, to_whole = (limits[0], math.ceil) if height * width < limits[0] else (limits[1], math.floor)
    scale = math.sqrt(limit / math.prod(size))
    return max(to_whole(size[0] * scale / side), 1) * side, max(to_whole(size[1] * scale / side), 1) * side


def data_mix(spec: ModelSpec) -> str | None:
    """The authors' name for this model's robot, if it is one of theirs."""
    robots = list(spec.embodiments.values())
    return next((mix for mix, robot in BY_DATA_MIX.items() if robots == [robot]), None)


def incompatibilities(spec: ModelSpec) -> list[str]:
    """Why the authors' code would not run this model rightly."""
    architecture, images = spec.architecture, spec.images
    canvas = processed_size(
        images.via or images.canvas, architecture.vision.token_side, qwen.pixel_limits(spec.qwen_files)
    )
    reasons = {
        "it has no expert": architecture.expert is None,
        "its second encoder is not a copy of the RGB tower": architecture.encoder is not None,
        f"its second encoder sees {images.geometry!r}, not base-frame points": images.geometry != "base",
        "it pads its images, and theirs stretches them": images.fit == "pad",
        f"their processor would make its canvas {canvas}": canvas != images.canvas,
        "its robot or its scaling is neither LIBERO's nor RoboCasa's": bool(spec.embodiments)
        and not data_mix(spec),
    }
    return [reason for reason, applies in reasons.items() if applies]


def _read_expert(head: dict[str, Any], text_width: int) -> ExpertArchitecture:
    blocks = head.get("diffusion_model_cfg") or {}
    qwen.require(blocks, _FIXED_BLOCKS)
    fields = {"action_dim": 15, "state_dim": 11, "horizon": head.get("future_action_window_size", 15) + 1}
    for section, keys in ((head, _HEAD_KEYS), (blocks, _BLOCK_KEYS)):
        fields |= {field: section[key] for field, key in keys.items() if section.get(key) is not None}
    if blocks.get("action_dit_hidden_dim", 0) is None:
        fields["width"] = text_width
    return parse(ExpertArchitecture, fields)


def _read_images(data: dict[str, Any], side: int, limits: tuple[int, int]) -> ImageFormat:
    if not data.get("obs_image_size"):
        height, width = data.get("pointmap_out_hw") or (224, 224)
        return ImageFormat(processed_size((height, width), side, limits))
    width, height = data["obs_image_size"]
    return ImageFormat(processed_size((height, width), side, limits), via=(height, width))


def _read_embodiments(
    mix: str | None, statistics: dict[str, Statistics], expert: ExpertArchitecture
) -> dict[str, Embodiment]:
    robot = BY_DATA_MIX.get(mix or "")
    if robot is None or (robot.action_dim, robot.used_state_dim) != (expert.action_dim, expert.state_dim):
        return {}
    return {name: dataclasses.replace(robot, name=name) for name in statistics}


def _with_extras(spec: ModelSpec, folder: epath.Path) -> ModelSpec:
    document = read_json(folder / EXTRAS)
    with blaming(folder / EXTRAS, KeyError, TypeError):
        if document["format_version"] != FORMAT_VERSION:
            raise InputError(f"format version {document['format_version']} needs a newer pmvla_jax.")
        extras = parse(_Extras, document)
    fast, expert = folder / FAST_FOLDER, spec.architecture.expert if extras.has_expert else None
    return dataclasses.replace(
        spec,
        architecture=dataclasses.replace(spec.architecture, expert=expert, encoder=extras.encoder),
        images=extras.images,
        embodiments=extras.embodiments,
        token_horizon=extras.token_horizon,
        fast_files={path.name: path.read_bytes() for path in fast.glob("*.json")} if fast.exists() else {},
    )


def _config(spec: ModelSpec) -> dict[str, Any]:
    framework: dict[str, Any] = {
        "name": "PointmapVLA",
        "qwenvl": {"base_vlm": f"./{QWEN_FOLDER}", "enable_thinking": spec.prompt.thinking},
        "pointmap": {"frame": "base"},
    }
    if expert := spec.architecture.expert:
        blocks = {key: getattr(expert, field) for field, key in _BLOCK_KEYS.items()}
        head = {key: getattr(expert, field) for field, key in _HEAD_KEYS.items()}
        framework["action_model"] = head | {"diffusion_model_cfg": blocks | _FIXED_BLOCKS}
    data = {
        "data_mix": data_mix(spec),
        "obs_image_size": list(reversed(spec.images.via or spec.images.canvas)),
        "pointmap_out_hw": list(spec.images.canvas),
        "include_state": True,
        "CoT_prompt": spec.prompt.template,
        "instruction_normalize": spec.prompt.normalise,
        "pointmap_origin_tag": spec.prompt.origin_tag,
    }
    return {
        "version_id": "0.21",
        "framework": framework,
        "datasets": {"vla_data": {key: value for key, value in data.items() if value is not None}},
        "trainer": {"pretrained_checkpoint": None},
    }
