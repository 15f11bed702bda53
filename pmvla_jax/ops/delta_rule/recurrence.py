"""The delta rule's recurrent state, from chunk to chunk."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

State = Float[Array, "*b dk dv"]
NewValues = Float[Array, "*b C dv"]


class Chunk(NamedTuple):
    decayed_k: Float[Array, "*b C dk"]  # Keys, times the initial state's decay up to each token.
    k_decay_to_end: Float[Array, "*b C dk"]  # Keys, times each token's decay up to the chunk's end.
    v: Float[Array, "*b C dv"]
    A: Float[Array, "*b C C"]  # The WY transform, from values to `v_new`.
    chunk_decay: Float[Array, "*b 1 1"]  # The initial state's decay up to the chunk's end.


def update_state(state: State | None, chunk: Chunk) -> tuple[State, NewValues]:
    """Returns the float32 state after `chunk`, and `v_new`. A `state` of None stands for zeros."""
    predicted_v = 0 if state is None else chunk.decayed_k @ state.astype(chunk.v.dtype)
    v_new = chunk.A @ (chunk.v - predicted_v)
    update = _sum_outer_products(chunk.k_decay_to_end, v_new).astype(jnp.float32)
    return update if state is None else state * chunk.chunk_decay + update, v_new


def scan_chunks(chunks: Chunk) -> tuple[State, State, NewValues]:
    """Scans the first axis. Returns the final state, the state before each chunk, and `v_new`."""

    def advance(state: State, chunk: Chunk) -> tuple[State, tuple[State, NewValues]]:
        next_state, v_new = update_state(state, chunk)
        return next_state, (state.astype(v_new.dtype), v_new)

    results: Any = jax.lax.scan(advance, _make_zero_state(chunks), chunks)
    final_state, (states, v_new) = results
    return final_state, states, v_new


@jax.custom_vjp
def scan_chunks_batched(chunks: Chunk) -> tuple[State, State, NewValues]:
    """Computes `scan_chunks` with more arithmetic and a fifth of the kernels.

    In either pass the loop contains one matmul, and the others cover all chunks at once.
    """
    return _run_forward(chunks)[0]


def _run_forward(chunks: Chunk) -> tuple[tuple[State, State, NewValues], tuple[Chunk, State]]:
    increments = _sum_outer_products(chunks.k_decay_to_end, chunks.A @ chunks.v)
    final_state, states = _scan_transitions(_make_zero_state(chunks), chunks, increments, reverse=False)
    states = checkpoint_name(states, "states")
    return (final_state, states, update_state(states, chunks)[1]), (chunks, states)


def _run_backward(residuals: tuple[Chunk, State], cotangents: tuple[State, State, NewValues]) -> tuple[Chunk]:
    chunks, states = residuals
    d_final_state, d_states, d_v_new = cotangents
    increments = d_states - _sum_outer_products(chunks.A @ chunks.decayed_k, d_v_new)
    _, d_next_states = _scan_transitions(d_final_state, chunks, increments, reverse=True)
    # In `update_state`, values and their predictions cancel before rounding. The scan's two terms would
    # cancel after it, which on similar tokens costs the gates' gradients most of their digits.
    _, apply_vjp = jax.vjp(lambda chunks: update_state(states, chunks), chunks)
    return apply_vjp((d_next_states.astype(jnp.float32), d_v_new))


scan_chunks_batched.defvjp(_run_forward, _run_backward)


def _scan_transitions(initial: State, chunks: Chunk, increments: State, reverse: bool) -> tuple[State, State]:
    """Scans S <- chunk_decay S - transition S + increment. With `reverse`, it scans the transpose."""
    transitions = _sum_outer_products(chunks.k_decay_to_end, chunks.A @ chunks.decayed_k)

    # The carry includes the state in the compute dtype, so that one kernel writes both.
    def advance(carry: tuple[State, State], inputs: tuple[Array, ...]) -> tuple[tuple[State, State], State]:
        state, cast_state = carry
        chunk_decay, transition, increment = inputs
        state = chunk_decay * state - (transition.mT if reverse else transition) @ cast_state + increment
        return (state, state.astype(increment.dtype)), cast_state

    carry = initial, initial.astype(increments.dtype)
    inputs = chunks.chunk_decay, transitions, increments
    (final_state, _), states = jax.lax.scan(advance, carry, inputs, reverse=reverse)
    return final_state, states


def _make_zero_state(chunks: Chunk) -> State:
    return jnp.zeros((*chunks.v.shape[1:-2], chunks.decayed_k.shape[-1], chunks.v.shape[-1]), jnp.float32)


def _sum_outer_products(k: Float[Array, "*b C k"], v: Float[Array, "*b C v"]) -> Float[Array, "*b k v"]:
    return jnp.einsum("...ck,...cv->...kv", k, v)
