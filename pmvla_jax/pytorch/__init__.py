"""An exported model in PyTorch, on transformers' stock Qwen3.5 classes. No JAX."""

from pmvla_jax.errors import require_extra

for _module in ("torch", "transformers"):
    require_extra(_module, "torch")

from pmvla_jax.pytorch.policy import Policy, load_policy  # noqa: E402

__all__ = ["Policy", "load_policy"]
