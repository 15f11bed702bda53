"""The device's results against the authors', on the golden data in `tests/data`."""

from pathlib import Path

import jax
import numpy as np

from pmvla_jax import Policy, load_policy
from pmvla_jax.bench.measurement import Check, TimingFunction
from pmvla_jax.bench.workload import Settings
from pmvla_jax.checkpoints.sources import open_checkpoint
from pmvla_jax.model.compiler_options import get_compiler_options
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.params import Params, abstract_parameters, unflatten, unstack_layers
from pmvla_jax.model.vla import PointmapVLA
from pmvla_jax.training.objectives import flow_errors
from tests.golden import case_examples, load_cases

CHECKPOINT_DIRECTORY = Path(__file__).parents[1] / "tests" / "data" / "tiny_libero"
# The action error is the maximum in float32, and the root mean square in bfloat16.
TOLERANCES = {
    "float32": {"actions": 1e-4, "loss": 2e-5, "gradient norm": 5e-4},
    "bfloat16": {"actions": 0.03, "loss": 0.03, "gradient norm": 0.1},
}


def prepare_conformance(dtype: str, settings: Settings) -> TimingFunction:
    """Compares the actions, the loss and the gradient norm in `dtype`. Nothing is timed."""
    cases = load_cases()
    policy = load_policy(CHECKPOINT_DIRECTORY, dtype)
    case = cases["padded"]
    differences = policy.run(case_examples(policy.processor, case), case["noise"]) - case["actions"]
    loss, gradient_norm = _compute_loss_and_gradient_norm(policy, cases["train"], dtype)
    errors = {
        "actions": np.abs(differences).max() if dtype == "float32" else np.sqrt(np.mean(differences**2)),
        "loss": abs(loss - cases["train"]["loss"]),
        "gradient norm": abs(gradient_norm / cases["train"]["global_grad_norm"] - 1),
    }
    checks = {
        f"{dtype} {name}": Check(
            bool(errors[name] <= limit), f"error {errors[name]:.1e}, tolerance {limit:g}"
        )
        for name, limit in TOLERANCES[dtype].items()
    }
    return lambda: checks


def _compute_loss_and_gradient_norm(
    policy: Policy, case: dict[str, np.ndarray], dtype: str
) -> tuple[float, float]:
    config = ExecutionConfig(dtype, "products", unroll=jax.default_backend() == "gpu", training=True)
    model = PointmapVLA(policy.spec.architecture, config)
    batch = policy.collate(case_examples(policy.processor, case))
    batch = batch._replace(actions=case["target_actions"][:, None])
    noise = case["noise"].reshape(8, 2, 1, 8, 10).transpose(1, 2, 0, 3, 4)
    times = case["times"].reshape(8, 2).T[:, None]

    def compute_loss(params: Params) -> jax.Array:
        return flow_errors(model, params, batch, model.apply({"params": params}, batch), noise, times).mean()

    flat_params = open_checkpoint(CHECKPOINT_DIRECTORY).load(abstract_parameters(model.architecture))
    params = unflatten(unstack_layers(flat_params) if config.unroll else flat_params)
    differentiate = jax.jit(jax.value_and_grad(compute_loss), compiler_options=get_compiler_options(config))
    loss, gradients = jax.device_get(differentiate(params))
    squared_norm = sum(np.sum(np.square(leaf, dtype=float)) for leaf in jax.tree.leaves(gradients))
    return float(loss), float(np.sqrt(squared_norm))
