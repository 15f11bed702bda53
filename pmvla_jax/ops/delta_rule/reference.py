"""The gated delta rule in plain JAX. For each token and value head, with a (dk, dv) state S:

    S <- exp(log_decay) S;   S <- S + beta k (v - S^T k)^T;   output = S^T q

Queries and keys have H heads, and each serves R value heads. The state is always float32.
"""

from typing import Any

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pmvla_jax.ops.delta_rule.recurrence import Chunk, scan_chunks, scan_chunks_batched, update_state
from pmvla_jax.ops.delta_rule.triangular_inverse import invert_unit_lower

Keys = Float[Array, "B T H dk"]
Values = Float[Array, "B T H R dv"]
Gates = Float[Array, "B T H R"]
State = Float[Array, "B H R dk dv"]

CHUNK_SIZE = 64  # Longer chunks take fewer kernels, move as many bytes, and lose digits on repeated keys.
MIN_LOG_DECAY = -100.0  # Its exponential is already below float32's normal range.
_MAX_UNROLLED_CHUNKS = 4  # Unrolled, the first chunk needs no state, and no state is stacked.


def decode_token(
    state: State,
    query: Float[Array, "B H dk"],
    key: Float[Array, "B H dk"],
    value: Float[Array, "B H R dv"],
    log_decay: Float[Array, "B H R"],
    beta: Float[Array, "B H R"],
) -> tuple[Float[Array, "B H R dv"], State]:
    """Returns the output for one token that follows `state`, and the next state."""
    query, key = (x[:, :, None, :, None] for x in (query, key))
    state = state * jnp.exp(log_decay)[..., None, None]
    v_new = beta[..., None] * (value - jnp.sum(state * key, axis=-2))
    state = state + key * v_new[..., None, :]
    return jnp.sum(state * query, axis=-2), state


def compute_outputs(*inputs: Array, **options: Any) -> Values:
    """Returns the outputs of `compute_outputs_and_state` for the same `inputs` and `options`."""
    return compute_outputs_and_state(*inputs, **options)[0]


def compute_outputs_and_state(
    query: Keys,
    key: Keys,
    value: Values,
    log_decay: Gates,
    beta: Gates,
    segment_ids: Int[Array, "B T"],
    *,
    chunk_size: int = CHUNK_SIZE,
    minimize_kernels: bool = False,
) -> tuple[Values, State]:
    """Returns the outputs and the final state. The state resets wherever `segment_ids` changes.

    Chunks have at most `chunk_size` tokens, and matmuls run in the dtype of `value`.
    `minimize_kernels` is for accelerators, where a kernel launch costs more than a small matmul.
    """
    length = segment_ids.shape[1]
    dtype = value.dtype
    num_chunks = -(-length // chunk_size)
    chunk_size = min(chunk_size, -(-length // (8 * num_chunks)) * 8)
    run_ids = jnp.cumsum(jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0, axis=1)

    def split_chunks(x: Array, pattern: str, mode: str = "constant") -> Array:
        # Padding tokens neither update nor decay the state.
        padding = [(0, 0), (0, num_chunks * chunk_size - length), *[(0, 0)] * (x.ndim - 2)]
        return einops.rearrange(jnp.pad(x, padding, mode), pattern, n=num_chunks)

    query, key = (split_chunks(x, "b (n c) h k -> n b h c k") for x in (query, key))
    value = split_chunks(value, "b (n c) h r v -> n b h r c v")
    log_decay, beta = (split_chunks(x, "b (n c) h r -> n b h r c") for x in (log_decay, beta))
    run_ids = split_chunks(run_ids, "b (n c) -> n b 1 1 c", "edge")
    pairwise_decay, decay_from_start, decay_to_end = _compute_decays(log_decay, run_ids)

    key_overlaps = _compute_gram(key)[:, :, :, None] * pairwise_decay * beta[..., None]
    A = (invert_unit_lower(key_overlaps, minimize_kernels) * beta[..., None, :]).astype(dtype)
    scores = jnp.einsum("nbhik,nbhjk->nbhij", query, key)
    intra_chunk_attn = (scores[:, :, :, None] * pairwise_decay).astype(dtype)

    # With the decays in the queries and keys, no matmul needs a separate pass to scale or transpose it.
    def apply_decay(x: Array, decay: Array) -> Array:
        return (x[:, :, :, None] * decay[..., None]).astype(dtype)

    query = apply_decay(query, decay_from_start)
    chunks = Chunk(
        decayed_k=apply_decay(key, decay_from_start),
        k_decay_to_end=apply_decay(key, decay_to_end),
        v=value,
        A=A,
        chunk_decay=decay_from_start[..., -1, None, None],
    )
    if num_chunks <= _MAX_UNROLLED_CHUNKS:
        state = None
        chunk_outputs = []
        for index in range(num_chunks):
            inter_chunk_output = 0 if state is None else query[index] @ state.astype(dtype)
            state, v_new = update_state(state, Chunk(*(x[index] for x in chunks)))
            chunk_outputs.append(intra_chunk_attn[index] @ v_new + inter_chunk_output)
        outputs = jnp.stack(chunk_outputs)
    else:
        state, states, v_new = (scan_chunks_batched if minimize_kernels else scan_chunks)(chunks)
        outputs = intra_chunk_attn @ v_new + query @ states
    assert state is not None
    return einops.rearrange(outputs, "n b h r c v -> b (n c) h r v")[:, :length], state


def _compute_decays(
    log_decay: Float[Array, "N B H R C"], run_ids: Int[Array, "N B 1 1 C"]
) -> tuple[Float[Array, "N B H R C C"], Float[Array, "N B H R C"], Float[Array, "N B H R C"]]:
    """Returns the decay from token j to token i, from the chunk's start to i, and from j to its end."""
    log_decay = jnp.maximum(log_decay, MIN_LOG_DECAY)
    causal_mask = jnp.tri(run_ids.shape[-1], dtype=bool) & (run_ids[..., :, None] == run_ids[..., None, :])
    previous_run_id = jnp.concatenate([run_ids[:1, ..., :1], run_ids[:-1, ..., -1:]])
    shifted = jnp.concatenate([log_decay[..., 1:], jnp.zeros_like(log_decay[..., :1])], axis=-1)
    return (
        jnp.exp(jnp.where(causal_mask, _sum_intervals(log_decay), -jnp.inf)),
        jnp.exp(jnp.cumsum(log_decay, axis=-1)) * (run_ids == previous_run_id),
        jnp.exp(jax.lax.cumsum(shifted, shifted.ndim - 1, reverse=True)) * (run_ids == run_ids[..., -1:]),
    )


@jax.custom_jvp
def _sum_intervals(log_decay: Float[Array, "*b C"]) -> Float[Array, "*b C C"]:
    """Entry (i, j), for j up to i, sums `log_decay` after j and up to i."""
    # In one cumulative sum, a large decay would round away the small ones after it. The coarse parts add
    # exactly, and the remainders are all small.
    coarse = jnp.round(log_decay * 1024) / 1024
    coarse, fine = jnp.cumsum(jnp.stack([coarse, log_decay - coarse]), axis=-1)
    return (coarse[..., :, None] - coarse[..., None, :]) + (fine[..., :, None] - fine[..., None, :])


@_sum_intervals.defjvp
def _sum_interval_tangents(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Sums term by term, since the gradients of the two cumulative sums would mostly cancel."""
    size = primals[0].shape[-1]
    terms = tangents[0][..., None, :] * jnp.tri(size, dtype=bool)
    return _sum_intervals(*primals), jnp.matmul(terms, jnp.tri(size, k=-1), precision="highest")


@jax.custom_vjp
def _compute_gram(key: Float[Array, "*b C k"]) -> Float[Array, "*b C C"]:
    """Returns the float32 Gram matrix of `key`. Its gradient takes one matmul, in the dtype of `key`."""
    return jnp.einsum("...ik,...jk->...ij", key, key, preferred_element_type=jnp.float32)


_compute_gram.defvjp(
    lambda key: (_compute_gram(key), key),
    lambda key, cotangent: ((cotangent + cotangent.mT).astype(key.dtype) @ key,),
)
