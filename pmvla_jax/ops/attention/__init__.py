"""Softmax attention: `attention(query, key, value, mask, segment_ids, implementation=...)`."""

from collections.abc import Iterator

import jax
import numpy as np

from pmvla_jax.ops.attention import cudnn, reference, splash
from pmvla_jax.ops.op import Kernel, Op, make_test_segment_ids


def _make_test_inputs(
    rng: np.random.Generator,
    query: jax.ShapeDtypeStruct,
    key: jax.ShapeDtypeStruct,
    value: jax.ShapeDtypeStruct,
    mask: jax.ShapeDtypeStruct | None,
    segment_ids: jax.ShapeDtypeStruct | None,
) -> Iterator[tuple[np.ndarray | None, ...]]:
    yield (
        *(rng.standard_normal(x.shape, np.float32).astype(x.dtype) for x in (query, key, value)),
        None if mask is None else (rng.random(mask.shape) < 0.5) | (np.arange(key.shape[1]) == 0),
        None if segment_ids is None else make_test_segment_ids(rng, segment_ids.shape),
    )


attention = Op(
    name="attention",
    reference=reference.compute_attention,
    kernels=(
        Kernel("cudnn", "gpu", cudnn.compute_attention, cudnn.is_applicable),
        Kernel("splash", "tpu", splash.compute_attention, splash.is_applicable),
    ),
    input_axes=(*[("batch", None, "heads")] * 3, ("batch",), ("batch",)),
    make_test_inputs=_make_test_inputs,
)
