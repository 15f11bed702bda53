"""The delta rule's input convolution: `short_convolution(qkv, weights, segment_ids, key_dim=...)`."""

from collections.abc import Iterator

import jax
import numpy as np

from pmvla_jax.ops.convolution import hopper, reference
from pmvla_jax.ops.op import Kernel, Op, make_test_segment_ids


def _make_test_inputs(
    rng: np.random.Generator,
    qkv: jax.ShapeDtypeStruct,
    weights: jax.ShapeDtypeStruct,
    segment_ids: jax.ShapeDtypeStruct,
) -> Iterator[tuple[np.ndarray, ...]]:
    yield (
        *(rng.standard_normal(x.shape, np.float32).astype(x.dtype) for x in (qkv, weights)),
        make_test_segment_ids(rng, segment_ids.shape),
    )


short_convolution = Op(
    name="convolution",
    reference=reference.convolve_qkv,
    kernels=(Kernel("hopper", "gpu", hopper.convolve_qkv, hopper.is_applicable),),
    input_axes=(("batch", None, "heads"), ("heads",), ("batch",)),
    make_test_inputs=_make_test_inputs,
)
