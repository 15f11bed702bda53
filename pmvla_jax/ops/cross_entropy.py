"""Next-token loss against a large vocabulary, without the full logits."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

CHUNK = 512


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def cross_entropy(
    hidden: Float[Array, "N d"],
    table: Float[Array, "V d"],
    labels: Int[Array, "N"],
    supervised: Bool[Array, "N"],
    chunk: int = CHUNK,
) -> tuple[Float[Array, ""], Float[Array, "N"]]:
    """The summed loss of the supervised tokens, and each token's loss, which carries no gradient.

    Logits exist for `chunk` tokens at a time, and the work grows with the supervised tokens alone.
    The gradient is formed in the same pass, so no logit is computed twice.
    """
    return _forward(hidden, table, labels, supervised, chunk)[0]


def _forward(
    hidden: Array, table: Array, labels: Array, supervised: Array, chunk: int
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    count, chunk = len(labels), min(chunk, len(labels))
    (order,) = jnp.nonzero(supervised, size=-(-count // chunk) * chunk, fill_value=count)
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def add_chunk(index: Array, totals: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        losses, hidden_gradient, table_gradient = totals
        rows = jax.lax.dynamic_slice_in_dim(order, index * chunk, chunk)
        inputs = hidden.at[rows].get(mode="fill", fill_value=0)
        is_label = labels.at[rows].get(mode="clip")[:, None] == jnp.arange(len(table))
        log_probabilities = jax.nn.log_softmax(product("nd,vd->nv", inputs, table))
        error = (jnp.exp(log_probabilities) - is_label).astype(hidden.dtype)
        # Rows past the last supervised token have zero inputs and point outside, so they add nothing.
        return (
            losses.at[rows].set(-jnp.sum(log_probabilities, axis=-1, where=is_label), mode="drop"),
            hidden_gradient.at[rows].set(
                product("nv,vd->nd", error, table).astype(hidden.dtype), mode="drop"
            ),
            table_gradient + product("nv,nd->vd", error, inputs),
        )

    zeros = jnp.zeros(count), jnp.zeros_like(hidden), jnp.zeros(table.shape)
    chunks = -(-supervised.sum() // chunk)
    losses, hidden_gradient, table_gradient = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
    return (losses.sum(), losses), (hidden_gradient, table_gradient.astype(table.dtype))


def _backward(
    chunk: int, gradients: tuple[Array, Array], cotangents: tuple[Array, Array]
) -> tuple[Array | None, ...]:
    return *((gradient * cotangents[0]).astype(gradient.dtype) for gradient in gradients), None, None


cross_entropy.defvjp(_forward, _backward)
