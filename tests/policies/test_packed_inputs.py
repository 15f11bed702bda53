import jax
import numpy as np
import pytest

from pmvla_jax.policies.packed_inputs import PackedInputs


@pytest.mark.parametrize("seed", range(3))
def test_arrays_of_any_size_and_dtype_reach_the_device_unchanged(seed):
    rng = np.random.default_rng(seed)
    dtypes = rng.permutation(["bool", "uint8", "float16", "int32", "float32"] * 2)
    arrays = [(100 * rng.random(rng.integers(1, 6, 3))).round().astype(dtype).T for dtype in dtypes]
    tree = {"arrays": arrays, "empty": np.zeros((2, 0, 3), np.float16), "nan": np.float32([np.nan, -np.inf])}
    packed = PackedInputs.from_tree(tree)
    assert len(jax.tree.leaves(packed)) == 1
    for actual, expected in zip(
        *map(jax.tree.leaves, (jax.jit(PackedInputs.unpack)(packed), tree)), strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)
