import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pmvla_jax.ops.cross_entropy import cross_entropy
from tests.support import close


@jax.jit
def both(hidden, table, labels, supervised):
    def full(hidden, table):
        each = optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, labels) * supervised
        return 0.3 * each.sum(), each

    def chunked(hidden, table):
        total, each = cross_entropy(hidden, table, labels, supervised, 16)
        return 0.3 * total, each

    return [jax.value_and_grad(loss, (0, 1), has_aux=True)(hidden, table) for loss in (chunked, full)]


@pytest.mark.parametrize("share", [0, 0.1, 0.6, 1])
def test_matches_the_full_logits(share):
    rng = np.random.default_rng(0)
    got, wanted = both(
        rng.normal(size=(50, 12)),
        rng.normal(size=(97, 12)),
        rng.integers(97, size=50),
        rng.random(50) < share,
    )
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        close(ours, theirs, 3e-5)


def test_never_holds_the_full_logits():
    tokens, vocabulary = 16_384, 20_000
    shapes = [
        ((tokens, 8), jnp.float32),
        ((vocabulary, 8), jnp.float32),
        ((tokens,), jnp.int32),
        ((tokens,), bool),
    ]
    gradient = jax.jit(jax.grad(lambda *arguments: cross_entropy(*arguments)[0], (0, 1)))
    memory = gradient.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * tokens * vocabulary / 8
