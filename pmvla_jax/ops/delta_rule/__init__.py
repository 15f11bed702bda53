"""The gated delta rule: `gated_delta_rule(query, key, value, log_decay, beta, segment_ids)`."""

from collections.abc import Iterator

import jax
import numpy as np

from pmvla_jax.ops.delta_rule import hopper, reference, tokamax
from pmvla_jax.ops.op import Kernel, Op, make_test_segment_ids


def _make_test_inputs(
    rng: np.random.Generator, *abstract_inputs: jax.ShapeDtypeStruct
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields random keys, repeated keys and strong decays.

    Repeated keys expose an inexact triangular inverse, and strong decays an exponential that overflows.
    """
    query, key, value = (rng.standard_normal(x.shape, np.float32) for x in abstract_inputs[:3])
    query, key = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (query, key))
    log_decay = -rng.exponential(0.1, value.shape[:-1])
    beta = rng.uniform(size=log_decay.shape)
    segment_ids = make_test_segment_ids(rng, value.shape[:2])
    repeated_key = np.broadcast_to(key[:, :1], key.shape)
    strong_log_decay = reference.MIN_LOG_DECAY * 10 ** rng.uniform(-4, 0, log_decay.shape)
    for inputs in (
        (query, key, value, log_decay, beta, segment_ids),
        (query, repeated_key, value, log_decay / 100, np.full_like(beta, 0.9), segment_ids),
        (query, key, value, strong_log_decay, beta, segment_ids),
    ):
        yield tuple(x.astype(abstract.dtype) for x, abstract in zip(inputs, abstract_inputs, strict=True))


gated_delta_rule = Op(
    name="delta rule",
    reference=reference.compute_outputs,
    kernels=(
        Kernel("hopper", "gpu", hopper.compute_outputs, hopper.is_applicable),
        Kernel("tokamax", "tpu", tokamax.compute_outputs, tokamax.is_applicable),
    ),
    input_axes=(*[("batch", None, "heads")] * 5, ("batch",)),
    make_test_inputs=_make_test_inputs,
)
