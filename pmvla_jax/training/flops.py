"""The arithmetic that a batch needs, without padding or recomputation, and what a device can do."""

import dataclasses
import functools
import math
import statistics
import timeit
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from pmvla_jax.formats.architecture import CODER_WIDTH, Architecture, TextArchitecture
from pmvla_jax.training.hardware import hardware_of
from pmvla_jax.training.recipe import Recipe


def training_flops(
    recipe: Recipe, architecture: Architecture, canvas: tuple[int, int], counts: Mapping[str, float]
) -> float:
    """A part costs once forward, again if gradients pass through it, and once more if its weights train."""
    rates, total = dataclasses.asdict(recipe.optimizer.rates), 0.0
    parts = forward_flops(architecture, canvas, counts, recipe.loss.noise_levels)
    for index, (part, forward) in enumerate(parts.items()):
        earlier = list(parts)[:index] if not part.endswith("tower") else []
        trains = rates[part] > 0 and part not in recipe.adapted_parts
        total += forward * (1 + any(rates[name] for name in (*earlier, part)) + trains)
    return total


def forward_flops(
    architecture: Architecture, canvas: tuple[int, int], counts: Mapping[str, float], noise_levels: int
) -> dict[str, float]:
    """For each part, in the order that they run. `counts` has the fields of `objectives.Counts`."""
    text, vision, expert = architecture.text, architecture.vision, architecture.expert
    patches = math.prod(canvas) // vision.patch**2
    image_tokens, merged = patches // vision.merge**2, vision.width * vision.merge**2
    block = vision.width * (4 * vision.width + 2 * vision.mlp_width + 2 * patches)
    image = patches * (3 * vision.patch**2 * vision.width + vision.depth * block) + image_tokens * merged * (
        merged + text.width
    )
    products = {"rgb_tower": counts["images"] * image, "pointmap_tower": counts["pointmaps"] * image}

    supervised = counts["answer_tokens"] + counts["action_tokens"]
    length = counts["tokens"] / max(counts["examples"], 1)
    layers = text.layer_types if supervised else text.layer_types[: (text.depth - 1) // 2 * 2 + 1]
    products["backbone"] = counts["tokens"] * sum(_layer(text, kind, length) for kind in layers)
    products["backbone"] += supervised * text.vocabulary * text.width

    if expert:
        width, tokens, crossing = expert.width, expert.horizon + 1, (text.depth + 1) // 2
        keys = (length - supervised / max(counts["examples"], 1)) / 2  # Half of the blocks read each kind.
        context = crossing * keys * width * (text.width + 2 * width)
        blocks = tokens * (
            crossing * width * (10 * width + 2 * keys)
            + (text.depth - crossing) * width * (12 * width + 2 * tokens)
        )
        coders = expert.horizon * width * (3 * width + CODER_WIDTH)
        products["expert"] = counts["chunks"] * (
            context + noise_levels * (blocks + coders + text.depth * 2 * width**2)
        )
    return {part: 2 * count for part, count in products.items()}


def _layer(text: TextArchitecture, kind: str, length: float) -> float:
    if kind == "full_attention":
        mixer = text.head_size * (
            text.width * (3 * text.heads + 2 * text.key_value_heads) + text.heads * length
        )
    else:
        keys, values = (
            text.delta_key_heads * text.delta_key_size,
            text.delta_value_heads * text.delta_value_size,
        )
        mixer = (
            text.width * (2 * keys + 3 * values + 2 * text.delta_value_heads)
            + 3 * values * text.delta_key_size
        )
    return mixer + 3 * text.width * text.mlp_width


@functools.cache
def peak_flops(dtype: str) -> float:
    """Of all devices together: the maker's bfloat16 figure, or else a timed large product."""
    device = jax.local_devices()[0]
    if hardware := hardware_of(device.device_kind):
        return hardware.flops * jax.device_count()
    # A host's CPU devices share its cores.
    return measured_flops(dtype) * (jax.process_count() if device.platform == "cpu" else jax.device_count())


def measured_flops(dtype: str) -> float:
    """Returns the median FLOP/s of a large matmul in `dtype`, on one device."""
    size, call_count = (1536, 5) if jax.default_backend() == "cpu" else (8192, 300)
    with jax.set_mesh(None), jax.default_device(jax.local_devices()[0]):
        # Constant inputs draw less power, so a GPU would clock higher than it can on real data.
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        matmul = jax.jit(lambda x: jnp.einsum("ik,jk->ij", x, x, preferred_element_type=jnp.float32))
        durations = timeit.repeat(lambda: matmul(matrix).block_until_ready(), number=1, repeat=call_count)
    return 2 * size**3 / statistics.median(durations)
