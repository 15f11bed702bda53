"""Qwen3.5's own files: its config, its tokenizer and its processor settings."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers
from etils import epath
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.architecture import Architecture, TextArchitecture, VisionArchitecture
from pmvla_jax.formats.documents import json_bytes, parse

Files = Mapping[str, bytes]

FILE_NAMES = (
    "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json",
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
    "video_preprocessor_config.json", "processor_config.json", "generation_config.json",
)  # fmt: skip
ACTION_RANGE = "pointmapvla_action_token_range"

PADDING, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
VISION_START, VISION_END, IMAGE, VIDEO = (
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
_MARKER_KEYS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}

# Our field, and its key in `config.json`.
_TEXT_KEYS = {
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "layer_types": "layer_types",
    "heads": "num_attention_heads",
    "key_value_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
    "delta_key_size": "linear_key_head_dim",
    "delta_value_size": "linear_value_head_dim",
    "convolution_width": "linear_conv_kernel_dim",
    "vocabulary": "vocab_size",
    "norm_epsilon": "rms_norm_eps",
}
_ROTARY_KEYS = {
    "rotary_fraction": "partial_rotary_factor",
    "rotary_base": "rope_theta",
    "rotary_sections": "mrope_section",
}
_VISION_KEYS = {
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "depth": "depth",
    "heads": "num_heads",
    "patch": "patch_size",
    "temporal_patch": "temporal_patch_size",
    "merge": "spatial_merge_size",
    "positions": "num_position_embeddings",
}
# Settings with one supported value. A config that leaves one out means that value.
_FIXED_TEXT = {"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True}
_FIXED_ROTARY = {"rope_type": "default", "mrope_interleaved": True}
_FIXED_VISION = {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "deepstack_visual_indexes": []}
_FIXED_PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

# Qwen3.5's split of text into words: letters with their marks, single digits, punctuation and spaces.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CHAT_TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' ~ message.role ~ '\\n' }}
{%- if message.content is string -%}{{ message.content | trim }}{%- else -%}
{%- for part in message.content -%}
{{ part.text | trim if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}
{%- endfor -%}{%- endif -%}
{{ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n<think>\\n' }}
{%- if enable_thinking is defined and enable_thinking is false -%}{{ '\\n</think>\\n\\n' }}{%- endif -%}
{%- endif -%}
"""


def read_files(folder: epath.Path) -> dict[str, bytes]:
    files = {name: (folder / name).read_bytes() for name in FILE_NAMES if (folder / name).exists()}
    for name in ("config.json", "tokenizer.json"):
        if name not in files:
            raise InputError(f"{folder / name} is missing.")
    return files


def document(files: Files, name: str) -> dict[str, Any]:
    with blaming(name, ValueError):
        return json.loads(files.get(name, b"{}"))


def read_architecture(files: Files) -> Architecture:
    config = document(files, "config.json")
    with blaming("config.json is not a supported Qwen3.5 config", KeyError):
        text, vision = config["text_config"], config["vision_config"]
        rotary = text["rope_parameters"]
        tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings"))
        require({"tie_word_embeddings": bool(tied)}, {"tie_word_embeddings": True})
        require(text, _FIXED_TEXT)
        require(rotary, _FIXED_ROTARY)
        require(vision, _FIXED_VISION)
        return Architecture(
            parse(TextArchitecture, _ours(text, _TEXT_KEYS) | _ours(text | rotary, _ROTARY_KEYS)),
            parse(VisionArchitecture, _ours(vision, _VISION_KEYS)),
        )


def require(settings: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    for key, value in fixed.items():
        if settings.get(key, value) != value:
            raise InputError(f"{key} is {settings[key]!r}, and only {value!r} is supported.")


def pixel_limits(files: Files) -> tuple[int, int]:
    """The least and the most pixels that Qwen's image processor gives an image."""
    settings = document(files, "processor_config.json").get("image_processor")
    settings = settings or document(files, "preprocessor_config.json")
    require(settings, _FIXED_PIXELS)
    size = settings.get("size") or {}
    return (
        settings.get("min_pixels") or size.get("shortest_edge", 65_536),
        settings.get("max_pixels") or size.get("longest_edge", 16_777_216),
    )


def thinks_by_default(files: Files) -> bool:
    """The templates of 0.8B and 2B think only when asked. A template is a program, and is never run."""
    template = b"".join(files.get(name, b"") for name in FILE_NAMES if "template" in name)
    template = template or files.get("tokenizer_config.json", b"")
    return not re.search(rb"enable_thinking\s+is\s+true", template)


def token_count(files: Files) -> int:
    """The least number of rows that the embedding needs."""
    ids = action_token_ids(files)
    return ids.stop if ids else document(files, "config.json")["text_config"]["vocab_size"]


def action_token_ids(files: Files) -> range:
    """Empty if the tokenizer has no action tokens."""
    if bounds := document(files, "config.json").get(ACTION_RANGE):
        return range(bounds[0], bounds[1] + 1)
    added = document(files, "tokenizer.json")["added_tokens"]
    ids = [token["id"] for token in added if token["content"].startswith("<robot_action_")]
    return range(min(ids), max(ids) + 1) if ids else range(0)


def with_action_tokens(files: Files, count: int) -> dict[str, bytes]:
    """Appends `count` action tokens to the tokenizer, and as many rows to the embedding."""
    tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    # transformers adds the tokens that only this file lists, and their ids come before ours.
    listed = document(files, "tokenizer_config.json").get("added_tokens_decoder", {})
    tokenizer.add_tokens([tokenizers.AddedToken(**listed[key]) for key in sorted(listed, key=int)])
    first = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens([f"<robot_action_{index}>" for index in range(count)])

    config = document(files, "config.json")
    config[ACTION_RANGE] = [first, first + count - 1]
    config["text_config"]["vocab_size"] += count
    return {**files, "config.json": json_bytes(config), "tokenizer.json": tokenizer.to_str().encode()}


def new_files(architecture: Architecture, texts: Iterable[str], *, least_pixels: int) -> dict[str, bytes]:
    """The files of a Qwen3.5 of any size, with a tokenizer of at most its vocabulary fitted to `texts`."""
    markers = [PADDING, TURN_START, TURN_END, *_MARKER_KEYS.values(), "<think>", "</think>"]
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=architecture.text.vocabulary - len(markers),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*texts, "user\nassistant\n\n"], trainer)
    tokenizer.add_special_tokens(markers)

    vision = architecture.vision
    pixels = _FIXED_PIXELS | {
        "size": {"shortest_edge": least_pixels, "longest_edge": 16_777_216},
        "patch_size": vision.patch,
        "temporal_patch_size": vision.temporal_patch,
        "merge_size": vision.merge,
        "processor_class": "Qwen3VLProcessor",
    }
    names = {
        "tokenizer_class": "Qwen3_5Tokenizer",
        "eos_token": TURN_END,
        "pad_token": PADDING,
        "unk_token": None,
    }
    return {
        "config.json": json_bytes(_config(architecture, tokenizer)),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json_bytes(names),
        "chat_template.jinja": _CHAT_TEMPLATE.encode(),
        "preprocessor_config.json": json_bytes(
            pixels | {"image_processor_type": "Qwen2VLImageProcessorFast"}
        ),
        "video_preprocessor_config.json": json_bytes(
            pixels | {"video_processor_type": "Qwen3VLVideoProcessor"}
        ),
    }


def _config(architecture: Architecture, tokenizer: tokenizers.Tokenizer) -> dict[str, Any]:
    text, vision = architecture.text, architecture.vision
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        **{key: tokenizer.token_to_id(marker) for key, marker in _MARKER_KEYS.items()},
        "text_config": {
            **_theirs(text, _TEXT_KEYS),
            **_FIXED_TEXT,
            "model_type": "qwen3_5_text",
            "num_hidden_layers": text.depth,
            "eos_token_id": tokenizer.token_to_id(TURN_END),
            "tie_word_embeddings": True,
            "rope_parameters": _theirs(text, _ROTARY_KEYS) | _FIXED_ROTARY,
        },
        "vision_config": {**_theirs(vision, _VISION_KEYS), **_FIXED_VISION, "out_hidden_size": text.width},
    }


def _ours(settings: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {field: settings[key] for field, key in keys.items()}


def _theirs(sizes: object, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(sizes, field) for field, key in keys.items()}
