"""The next-token loss and the flow-matching loss. A stage differs only in which of them its batches feed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Key

from pmvla_jax.inputs.batch import Batch, Target
from pmvla_jax.model.action_expert import Chunks
from pmvla_jax.model.backbone import Features
from pmvla_jax.model.params import Params
from pmvla_jax.model.sharding import make_partition_spec
from pmvla_jax.model.vla import PointmapVLA
from pmvla_jax.ops.cross_entropy import cross_entropy
from pmvla_jax.training.recipe import LossConfig

Scalar = Float[Array, ""]


class Counts(NamedTuple):
    """What the whole batch holds. Each part of it divides by these, so the parts' losses simply add up."""

    examples: Scalar
    tokens: Scalar
    images: Scalar
    pointmaps: Scalar
    chunks: Scalar
    answer_tokens: Scalar
    action_tokens: Scalar
    action_entries: Scalar

    def numbers(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._asdict().items()}


def count(batch: Batch) -> Counts:
    marks = (
        batch.segments.max(axis=-1),
        batch.segments > 0,
        batch.image_starts < batch.tokens.shape[-1],
        batch.has_pointmap,
        batch.action_segments > 0,
        batch.targets == Target.ANSWER,
        batch.targets == Target.ACTION,
        batch.action_mask,
    )
    return Counts(*(jnp.sum(mark, dtype=jnp.float32) for mark in marks))


def loss(
    model: PointmapVLA,
    params: Params,
    batch: Batch,
    keys: Key[Array, "B"],
    counts: Counts,
    config: LossConfig,
    *,
    tokens: bool,
    dropout: bool = True,
) -> tuple[Scalar, dict[str, Scalar]]:
    """This part's share of the batch's loss, and of each of its terms."""
    features = model.apply({"params": params}, batch)
    total, terms = jnp.zeros(()), {}
    if tokens:
        summed, each = token_losses(features.final, params["backbone"]["embedding"], batch)
        total += config.token_weight * summed / jnp.maximum(counts.answer_tokens + counts.action_tokens, 1)
        terms["answer_loss"] = jnp.sum(each, where=batch.targets == Target.ANSWER) / jnp.maximum(
            counts.answer_tokens, 1
        )
        terms["action_token_loss"] = jnp.sum(each, where=batch.targets == Target.ACTION) / jnp.maximum(
            counts.action_tokens, 1
        )
    if expert := model.architecture.expert:
        noise_keys, time_keys, dropout_keys = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(keys)
        levels = (batch.actions.shape[1], config.noise_levels)
        noise = jax.vmap(lambda key: jax.random.normal(key, (*levels, *batch.actions.shape[2:])))(noise_keys)
        times = jax.vmap(
            lambda key: flow_times(key, levels, expert.time_alpha, expert.time_beta, expert.time_limit)
        )(time_keys)
        features = features._replace(layers=_scale_gradient(features.layers, config.expert_gradient))
        errors = flow_errors(model, params, batch, features, noise, times, dropout_keys if dropout else None)
        terms["flow_loss"] = errors.sum() / jnp.maximum(config.noise_levels * counts.action_entries, 1)
        total += config.flow_weight * terms["flow_loss"]
    return total, {"loss": total, **terms}


def token_losses(
    final: Float[Array, "B T d"], embedding: Float[Array, "V d"], batch: Batch
) -> tuple[Scalar, Float[Array, "B T"]]:
    """The summed loss of the supervised tokens, and each one's. Every device works through its own tokens."""

    def local(final: Array, table: Array, labels: Array, supervised: Array) -> tuple[Array, Array]:
        summed, each = cross_entropy(
            final.reshape(labels.size, -1), table, labels.ravel(), supervised.ravel()
        )
        return summed.reshape(1, 1), each.reshape(labels.shape)

    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty and mesh.size > 1:
        rows = make_partition_spec(("batch", "heads"), batch.tokens.shape, mesh.shape)
        local = jax.shard_map(
            local, in_specs=(rows, PartitionSpec(), rows, rows), out_specs=rows, check_vma=False
        )
    summed, each = local(
        final, embedding.astype(final.dtype), jnp.roll(batch.tokens, -1, axis=1), batch.targets > 0
    )
    return summed.sum(), each


def flow_times(
    key: Key[Array, ""], shape: tuple[int, ...], alpha: float, beta: float, limit: float
) -> Float[Array, "..."]:
    """The authors' times, which lean toward the noise."""
    # Beta(alpha, 1) is a power of a uniform, which needs no rejection loop.
    draws = (
        jax.random.uniform(key, shape) ** (1 / alpha)
        if beta == 1
        else jax.random.beta(key, alpha, beta, shape)
    )
    return (limit - draws) / limit


def flow_errors(
    model: PointmapVLA,
    params: Params,
    batch: Batch,
    features: Features,
    noise: Chunks,
    times: Float[Array, "B A R"],
    dropout_keys: Key[Array, "B"] | None = None,
) -> Chunks:
    """Squared errors of the velocity, and zero where masked."""
    mask, t = batch.action_mask[:, :, None], times[..., None, None]
    actions = batch.actions[:, :, None]
    noisy = (1 - t) * noise + t * actions
    velocity = model.apply(
        {"params": params}, batch, features, noisy, times, dropout_keys, method=PointmapVLA.predict_velocity
    )
    return jnp.where(mask, velocity - (actions - noise), 0) ** 2


def _scale_gradient(tree: object, scale: float) -> object:
    if scale == 1:
        return tree
    frozen = jax.lax.stop_gradient(tree)
    return frozen if scale == 0 else jax.tree.map(lambda x, fixed: fixed + scale * (x - fixed), tree, frozen)
