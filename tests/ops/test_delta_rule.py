import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pmvla_jax.ops.delta_rule.reference import compute_outputs_and_state, decode_token
from pmvla_jax.ops.delta_rule.triangular_inverse import invert_unit_lower
from tests.support import close

B, H, R, DK, DV = 2, 2, 2, 8, 6
SCANNED = functools.partial(compute_outputs_and_state, chunk_size=32)  # Too many chunks to unroll.
BATCHED = functools.partial(SCANNED, minimize_kernels=True)


def token_by_token(query, key, value, log_decay, beta, segments):
    """The definition, written apart from the code under test."""

    def advance(state, token):
        q, k, v, g, b, restarts = token
        state = jnp.where(restarts[:, None, None, None, None], 0, state * jnp.exp(g)[..., None, None])
        state += jnp.einsum(
            "bhk,bhrv->bhrkv", k, b[..., None] * (v - jnp.einsum("bhrkv,bhk->bhrv", state, k))
        )
        return state, jnp.einsum("bhrkv,bhk->bhrv", state, q)

    restarts = jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0
    tokens = [x.swapaxes(0, 1) for x in (query, key, value, log_decay, beta, restarts)]
    state, outputs = jax.lax.scan(advance, jnp.zeros((B, H, R, DK, DV), value.dtype), tokens)
    return outputs.swapaxes(0, 1), state


def inputs(kind, length, seed=0):
    rng = np.random.default_rng(seed)
    query, key = rng.normal(size=(2, B, length, H, DK))
    value, gates = rng.normal(size=(B, length, H, R, DV)), (B, length, H, R)
    log_decay, beta, segments = (
        -rng.exponential(0.2, gates),
        rng.uniform(size=gates),
        np.ones((B, length), int),
    )
    if kind == "repeated keys":
        key, beta, log_decay = np.broadcast_to(key[:, :1], key.shape), np.full(gates, 0.9), log_decay * 1e-3
    if kind == "similar tokens":  # As in a flat part of a picture.
        key, value = key[:, :1] + 0.1 * key, value[:, :1] + 0.02 * value
        beta, log_decay = np.full(gates, 0.9), log_decay * 1e-3
    if kind == "extreme gates":
        log_decay = rng.choice(
            [0, -1e-7, -0.01, -30, -1e4, -1e30], gates, p=[0.3, 0.3, 0.25, 0.05, 0.05, 0.05]
        )
        beta = rng.choice([0, 1e-8, 1 - 1e-7, 1], gates)
    if kind == "packed":
        segments = np.cumsum(rng.random((B, length)) < 0.06, axis=1)
        segments[0, 64:] += 1  # One that begins with a chunk.
    key = key / np.linalg.norm(key, axis=-1, keepdims=True)
    return [np.float32(x) for x in (query, key, value, log_decay, beta)], segments


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(rule, arrays, segments):
    def scalar(arrays):
        output, state = rule(*arrays, segments)
        return jnp.sum(jnp.sin(output)) + jnp.sum(state**2), (output, state)

    gradients, results = jax.grad(scalar, has_aux=True)(arrays)
    return *results, *gradients


@pytest.mark.parametrize(
    ("rule", "length"),
    [(compute_outputs_and_state, 21), (compute_outputs_and_state, 190), (SCANNED, 190), (BATCHED, 190)],
)
@pytest.mark.parametrize("kind", ["random", "repeated keys", "extreme gates", "packed"])
def test_chunks_match_token_by_token_in_values_and_gradients(kind, rule, length):
    """Against float64. On repeated keys, float32 itself costs the recurrence 2e-5 of the decay's gradient."""
    arrays, segments = inputs(kind, length)
    with jax.enable_x64():
        exact = jax.device_get(with_gradients(token_by_token, [np.float64(x) for x in arrays], segments))
    results = (with_gradients(candidate, arrays, segments) for candidate in (rule, token_by_token))
    for got, recurrent, wanted in zip(*results, exact, strict=True):
        close(got, wanted, max(1e-5 * max(np.abs(wanted).max(), 1), 4 * np.abs(recurrent - wanted).max()))


def test_many_small_chunks():
    arrays, segments = inputs("packed", 100, seed=1)
    chunked = jax.jit(functools.partial(compute_outputs_and_state, chunk_size=8))(*arrays, segments)
    for got, wanted in zip(chunked, token_by_token(*arrays, segments), strict=True):
        close(got, wanted, 2e-5)


def test_a_step_continues_from_the_chunks_in_float32():
    arrays, segments = inputs("random", 22)
    _, state = jax.jit(compute_outputs_and_state)(*(x[:, :-1] for x in arrays), segments[:, :-1])
    output, state = decode_token(state, *(x[:, -1] for x in arrays))
    wanted, wanted_state = token_by_token(*arrays, segments)
    close(output, wanted[:, -1], 2e-5)
    close(state, wanted_state, 2e-5)
    narrow = [*(x.astype(jnp.bfloat16) for x in arrays[:3]), *arrays[3:]]
    assert jax.eval_shape(compute_outputs_and_state, *narrow, segments)[1].dtype == jnp.float32


def test_nan_is_not_hidden():
    arrays, segments = inputs("random", 21)
    arrays[2][0, 3] = np.nan
    assert np.isnan(with_gradients(compute_outputs_and_state, arrays, segments)[0][0, 3:]).all()


@pytest.mark.parametrize(("size", "minimize_kernels"), [(1, False), (7, False), (64, False), (64, True)])
def test_the_inverse_is_exact_where_a_power_series_is_not(size, minimize_kernels):
    matrix = np.full((size, size), 0.9, np.float32)
    inverse = jax.jit(invert_unit_lower, static_argnums=1)(matrix, minimize_kernels)
    close(inverse, np.linalg.inv(np.eye(size) + np.tril(matrix, -1)), 1e-6)


def bfloat16_case(kind, length):
    """Rounded inputs, their segments, and what float32 makes of them."""
    arrays, segments = inputs(kind, length)
    narrow = [*(x.astype(jnp.bfloat16) for x in arrays[:3]), *arrays[3:]]
    return narrow, segments, with_gradients(token_by_token, [np.float32(x) for x in narrow], segments)


@pytest.mark.parametrize(
    ("kind", "length", "rule"),
    [
        ("random", 190, compute_outputs_and_state),
        ("packed", 700, compute_outputs_and_state),
        ("packed", 700, BATCHED),
    ],
)
def test_bfloat16_stays_within_a_few_roundings_in_values_and_gradients(kind, length, rule):
    narrow, segments, exact = bfloat16_case(kind, length)
    for got, wanted in zip(with_gradients(rule, narrow, segments), exact, strict=True):
        assert np.linalg.norm(np.float32(got) - wanted) < 4 * 2**-8 * np.linalg.norm(wanted)


def test_few_kernels_lose_no_more_to_bfloat16_on_similar_tokens():
    narrow, segments, exact = bfloat16_case("similar tokens", 190)
    results = (with_gradients(rule, narrow, segments) for rule in (BATCHED, SCANNED))
    for got, plain, wanted in zip(*results, exact, strict=True):
        assert np.linalg.norm(np.float32(got) - wanted) < 1.5 * np.linalg.norm(np.float32(plain) - wanted)
