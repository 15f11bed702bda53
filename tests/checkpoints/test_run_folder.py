import jax
import jax.numpy as jnp
import pytest
from etils import epath

from pmvla_jax.checkpoints.run_folder import Saver, load_parameters
from pmvla_jax.model.params import flatten


@pytest.mark.slow
def test_a_tensor_of_over_a_gibibyte_is_saved_and_read_as_bfloat16(tmp_path):
    """The 4B model has several on one card."""
    folder, rows = epath.Path(tmp_path), jnp.arange(1100.0)[:, None] % 256
    parts = {"params": {"embedding": jnp.broadcast_to(rows, (1100, 1 << 18))}}
    saver = Saver(folder, 1, parts)
    saver.save(1, parts)
    saver.close()
    wanted = flatten({"embedding": jax.ShapeDtypeStruct((1100, 1 << 18), jnp.bfloat16)})
    (loaded,) = load_parameters(folder, 1, wanted).values()
    assert (loaded == rows).all()
