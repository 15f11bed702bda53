"""The calls into jax-linear-attention. Its own plain-JAX versions replace the kernels, which need a GPU."""

import jax
import jax.numpy as jnp
import pytest

from pmvla_jax.ops.convolution import short_convolution
from pmvla_jax.ops.delta_rule import gated_delta_rule
from pmvla_jax.ops.kernel_selection import OpCall, validate_kernel

library_reference = pytest.importorskip("jla.ops.reference", reason="needs the `hopper` extra")


@pytest.mark.parametrize(("batch_size", "length", "library_shape"), [(8, 48, (2, 192)), (3, 40, (3, 40))])
def test_concatenated_sequences_stay_independent(batch_size, length, library_shape, monkeypatch):
    shapes = set()

    def run_library_reference(query, key, value, *gates, **options):
        shapes.add(value.shape[:2])
        query, key = (jnp.repeat(x, value.shape[2] // x.shape[2], axis=2) for x in (query, key))
        return library_reference.gated_delta_rule(query, key, value, *gates, **options)

    monkeypatch.setattr("jla.ops.mosaic_gpu.gated_delta_rule.gated_delta_rule", run_library_reference)
    key = jax.ShapeDtypeStruct((batch_size, length, 2, 16), jnp.float32)
    value = jax.ShapeDtypeStruct((batch_size, length, 2, 2, 8), jnp.float32)
    gates = jax.ShapeDtypeStruct(value.shape[:-1], jnp.float32)
    inputs = (key, key, value, gates, gates, jax.ShapeDtypeStruct(value.shape[:2], jnp.int32))
    assert max(validate_kernel(OpCall(gated_delta_rule, inputs, "cpu", True), "hopper")) < 1e-3
    assert shapes == {library_shape}


def test_the_convolution_kernels_get_their_channels(monkeypatch):
    import equinox
    from jla.layers.conv import ShortConv

    def convolve(x, weight, segment_ids):
        layer = equinox.tree_at(lambda layer: layer.weight, ShortConv(*weight.shape), weight)
        return layer(x, segment_ids=segment_ids)[0]

    def convolve_and_normalize(x, weight, segment_ids, head_dim):
        heads = convolve(x, weight, segment_ids).reshape(*x.shape[:2], -1, head_dim)
        return library_reference.l2norm(heads).reshape(x.shape)

    monkeypatch.setattr("jla.ops.mosaic_gpu.short_conv.short_conv", convolve)
    monkeypatch.setattr("jla.ops.mosaic_gpu.short_conv_l2norm.short_conv_l2norm", convolve_and_normalize)
    inputs = (
        jax.ShapeDtypeStruct((2, 30, 3, 32), jnp.float32),
        jax.ShapeDtypeStruct((3, 32, 4), jnp.float32),
        jax.ShapeDtypeStruct((2, 30), jnp.int32),
    )
    call = OpCall(short_convolution, inputs, "cpu", True, (("key_dim", 8),))
    assert max(validate_kernel(call, "hopper")) < 1e-5
