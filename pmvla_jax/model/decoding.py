"""Generating tokens, one at a time, from the backbone's caches."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from pmvla_jax.inputs.batch import Batch
from pmvla_jax.model.attention import AttentionCache
from pmvla_jax.model.vla import PointmapVLA


class _Progress(NamedTuple):
    written: Int[Array, ""]
    tokens: Int[Array, "B limit"]
    done: Bool[Array, "B"]
    caches: Any


def generate(
    model: PointmapVLA,
    params: Any,
    batch: Batch,
    key: Key[Array, ""],
    temperature: Float[Array, ""] | float,
    *,
    limit: int,
    stop: int,
) -> Int[Array, "B limit"]:
    """Continues each row's one prompt until `stop`, which also fills the rest. Temperature 0 is greedy."""
    model = model.clone(execution_config=dataclasses.replace(model.execution_config, return_cache=True))
    rows, length = batch.tokens.shape
    variables = {"params": params}
    segments = jnp.pad(batch.segments, [(0, 0), (0, limit)], constant_values=1)

    def choose(progress: _Progress, final: Float[Array, "B T d"]) -> _Progress:
        logits: Any = model.apply(variables, method=lambda vla: vla.backbone.compute_logits(final[:, -1]))
        noise = jax.random.gumbel(jax.random.fold_in(key, progress.written), logits.shape)
        token = jnp.where(progress.done, stop, jnp.argmax(logits + temperature * noise, axis=-1))
        tokens = progress.tokens.at[:, progress.written].set(token)
        return _Progress(progress.written + 1, tokens, token == stop, progress.caches)

    def extend(progress: _Progress) -> _Progress:
        cache_position = length + progress.written - 1
        visible = jnp.where(jnp.arange(length + limit) <= cache_position, segments, 0)
        positions = batch.positions[:, -1:] + progress.written
        token = progress.tokens[:, progress.written - 1, None]
        features: Any = model.apply(
            variables,
            method=lambda vla: vla.backbone(
                vla.backbone.embed(token), positions, visible, progress.caches, cache_position
            ),
        )
        return choose(progress._replace(caches=features.caches), features.final)

    prompt: Any = model.apply(variables, batch)
    start = _Progress(
        jnp.int32(0), jnp.full((rows, limit), stop), jnp.zeros(rows, bool), _with_room(prompt.caches, limit)
    )
    return jax.lax.while_loop(
        lambda progress: (progress.written < limit) & ~progress.done.all(),
        extend,
        choose(start, prompt.final),
    ).tokens


def _with_room(caches: Any, tokens: int) -> Any:
    def grow(x: Float[Array, "... S G e"]) -> Array:
        return jnp.pad(x, [*[(0, 0)] * (x.ndim - 3), (0, tokens), (0, 0), (0, 0)])

    def is_attention(node: object) -> bool:
        return isinstance(node, AttentionCache)

    return jax.tree.map(
        lambda node: jax.tree.map(grow, node) if is_attention(node) else node, caches, is_leaf=is_attention
    )
