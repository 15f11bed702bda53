"""Choosing the micro-batch, rematerialization and unrolling from the device's memory."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.model.execution import Remat
from pmvla_jax.ops import cross_entropy
from pmvla_jax.training.recipe import Recipe
from pmvla_jax.training.trainable import peak_rate, run_parameters

_OPTIMIZER_BYTES = {"adamw": 8, "muon": 4, "adafactor": 0}  # Per trained parameter.
# The saved activations of a layer, as a multiple of its matmul outputs, by (remat, unroll).
_SAVED_ACTIVATIONS = {
    ("none", False): 4.0,
    ("none", True): 1.9,
    ("products", False): 1.0,
    ("products", True): 1.0,
    ("full", False): 0.12,
    ("full", True): 0.12,
}
_LOGIT_BYTES = cross_entropy.CHUNK * 10  # Per vocabulary entry, for one chunk of the cross-entropy.
_MEMORY_FRACTION = 0.95  # The rest is for prefetched batches and fragmentation.
_CPU_MICROBATCH_TOKENS = 8192
# Below about this, reading the weights takes longer than multiplying by them.
_MIN_EFFICIENT_TOKENS = 512


@dataclasses.dataclass(frozen=True)
class StepShape:
    """What determines the memory of a train step, besides the recipe."""

    architecture: Architecture
    batch: Batch  # Of any number of sequences; only the other axes are read.
    has_token_loss: bool
    mesh_shape: tuple[int, int, int]

    def count_local_sequences(self, recipe: Recipe) -> int:
        """Returns how many of the sequences of a step each device processes."""
        replica, fsdp, _ = self.mesh_shape
        return math.ceil(recipe.rows / (replica * fsdp))

    def count_params(self, recipe: Recipe) -> tuple[int, int]:
        """Returns the number of all parameters, and of those that `recipe` trains."""
        sizes = {path: param.size for path, param in run_parameters(recipe, self.architecture).items()}
        return sum(sizes.values()), sum(size for path, size in sizes.items() if peak_rate(recipe, path))

    def estimate_state_bytes(self, recipe: Recipe) -> float:
        """Estimates one device's weights, optimizer state and gradients."""
        _, fsdp, tensor = self.mesh_shape
        total_count, trained_count = self.count_params(recipe)
        item_size = _get_item_size(recipe)
        master_bytes = 4 if item_size < 4 else 0
        accumulator_bytes = 4 if (recipe.accumulation or 1) > 1 else 0
        # Unrolled, each gradient is added to the accumulator as soon as it exists.
        gradient_bytes = 0 if recipe.unroll and accumulator_bytes else item_size
        ema_bytes = 4 if recipe.optimizer.ema_decay else 0
        trained_bytes = master_bytes + _OPTIMIZER_BYTES[recipe.optimizer.kind] + ema_bytes
        trained_bytes += accumulator_bytes + gradient_bytes
        # Unrolling copies the frozen weights, which are stored stacked.
        frozen_copy_bytes = (total_count - trained_count) * item_size if recipe.unroll else 0
        return (total_count * item_size + trained_count * trained_bytes + frozen_copy_bytes) / (fsdp * tensor)

    def estimate_peak_bytes(self, recipe: Recipe) -> float:
        """Estimates one device's peak memory, for a `recipe` that `list_executions` yielded."""
        _, fsdp, tensor = self.mesh_shape
        text = self.architecture.text
        vision = self.architecture.vision
        expert = self.architecture.expert
        item_size = _get_item_size(recipe)
        tokens = self.batch.tokens.shape[1]
        patches = math.prod(self.batch.images.shape[1:4]) // vision.patch**2

        qkvz_size = text.delta_key_heads * (sum(text.delta_sections) + text.delta_sections[2])
        layer_outputs = tokens * (qkvz_size + 2 * text.mlp_width + 4 * text.width)
        rates = recipe.optimizer.rates
        # Gradients pass through a component only if it or an earlier one trains.
        trained_tower_count = bool(rates.rgb_tower) + bool(rates.pointmap_tower)
        matmul_outputs = trained_tower_count * vision.depth * patches * (6 * vision.width + vision.mlp_width)
        if trained_tower_count or rates.backbone:
            matmul_outputs += text.depth * layer_outputs
        if expert:
            expert_tokens = self.batch.state.shape[1] * recipe.loss.noise_levels * (expert.horizon + 1)
            matmul_outputs += text.depth * expert_tokens * 12 * expert.width
        saved = _SAVED_ACTIVATIONS[recipe.remat or "products", bool(recipe.unroll)] * matmul_outputs
        transient = 6 * layer_outputs + 6 * text.heads * tokens**2 + text.depth * tokens * text.width
        sequence_count = math.ceil(self.count_local_sequences(recipe) / (recipe.accumulation or 1))
        activation_bytes = sequence_count * item_size * (saved + transient) / tensor

        # Without remat, the weights that the forward pass gathers are kept for the backward pass.
        gathered_fraction = 1 if recipe.remat == "none" else min(3 / text.groups, 1)
        gathered_bytes = (fsdp > 1) * gathered_fraction * item_size * self.count_params(recipe)[0] / tensor
        embedding_gradient_bytes = 8 * text.width if peak_rate(recipe, "backbone/embedding") else 0
        head_bytes = self.has_token_loss * text.vocabulary * (embedding_gradient_bytes + _LOGIT_BYTES)
        return self.estimate_state_bytes(recipe) + activation_bytes + gathered_bytes + head_bytes


def list_executions(recipe: Recipe, shape: StepShape, platform: str) -> Iterator[Recipe]:
    """Yields `recipe` with `accumulation`, `remat` and `unroll` set, fastest first. Given values are kept."""
    accumulations = _list_accumulations(recipe, shape, platform)
    step_tokens = shape.count_local_sequences(recipe) * shape.batch.tokens.shape[1]
    efficient = [count for count in accumulations if step_tokens / count >= _MIN_EFFICIENT_TOKENS]
    # Unrolled, a GPU copies no weights or residuals, and cuBLAS adds each gradient into its accumulator.
    default_unrolls = (True, False) if platform == "gpu" else (False,)
    unrolls = default_unrolls if recipe.unroll is None else (recipe.unroll,)
    settings: list[tuple[bool, int, Remat]] = []
    for unroll in () if recipe.remat else unrolls:
        # A scan without remat stacks every intermediate, which is slower than recomputing them.
        remats: tuple[Remat, ...] = ("none", "products") if unroll else ("products",)
        settings += itertools.product([unroll], efficient or accumulations[:1], remats)
    settings += itertools.product(unrolls, accumulations, [recipe.remat or "full"])
    for unroll, accumulation, remat in settings:
        yield dataclasses.replace(recipe, accumulation=accumulation, remat=remat, unroll=unroll)


def _list_accumulations(recipe: Recipe, shape: StepShape, platform: str) -> list[int]:
    """Returns the numbers of equal micro-batches that respect `recipe.device_tokens`, in ascending order."""
    if recipe.accumulation:
        return [recipe.accumulation]
    sequence_count = shape.count_local_sequences(recipe)
    max_tokens = recipe.device_tokens or (_CPU_MICROBATCH_TOKENS if platform == "cpu" else math.inf)
    max_sequences = max(max_tokens / shape.batch.tokens.shape[1], 1)
    divisors = (count for count in range(1, sequence_count + 1) if sequence_count % count == 0)
    return [count for count in divisors if sequence_count // count <= max_sequences]


def describe_execution(recipe: Recipe) -> str:
    """Returns the settings that `list_executions` chose for `recipe`, as text."""
    layers = "unrolled" if recipe.unroll else "scanned"
    return f"accumulation {recipe.accumulation}, remat {recipe.remat}, {layers} layers"


def list_fitting_executions(
    recipe: Recipe, shape: StepShape, platform: str, memory: float | None
) -> list[Recipe]:
    """Returns those of `list_executions` that are estimated to fit `memory` bytes, or else the smallest."""
    candidates = list(list_executions(recipe, shape, platform))
    fitting = [
        c for c in candidates if memory is None or shape.estimate_peak_bytes(c) <= _MEMORY_FRACTION * memory
    ]
    return fitting or [min(candidates, key=shape.estimate_peak_bytes)]


def _get_item_size(recipe: Recipe) -> int:
    return 2 if recipe.dtype == "bfloat16" else 4
