import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pmvla_jax import InputError, pytorch
from pmvla_jax.bench import pytorch_baseline
from pmvla_jax.bench.pytorch_baseline.kernels import REFERENCE_KERNELS, validate_delta_rule
from pmvla_jax.bench.pytorch_baseline.static_model import StaticModel
from pmvla_jax.bench.pytorch_baseline.tasks import PredictTask
from pmvla_jax.bench.workload import Settings, make_observation
from tests.support import TINY, case_observation

SETTINGS = Settings(size="tiny", dtype="bfloat16", rows=2)


@pytest.fixture(scope="module")
def torch_policy():
    return pytorch.load_policy(TINY)


@pytest.fixture(scope="module")
def static_model(torch_policy):
    return StaticModel(torch_policy.model, torch_policy.spec.images.canvas, REFERENCE_KERNELS)


@pytest.fixture(scope="module")
def batch(torch_policy):
    """One left-padded and one full sequence, with an action prefix, masked actions and a missing pointmap."""
    rng = np.random.default_rng(0)
    examples = [
        torch_policy.processor.task(case_observation(rng, instruction=text), torch_policy.spec.embodiment())
        for text in ("lift", "pick up the black bowl and put it on the plate")
    ]
    arrays = torch_policy.collate(examples)
    assert (arrays.segments[:, 0] == [0, 1]).all()
    arrays.actions[:] = rng.normal(size=arrays.actions.shape)
    arrays.kept[0, 0, :2] = 1, 0.5
    arrays.action_mask[0, 0, -2:] = False
    arrays.action_mask[1, ..., -1] = False
    arrays.has_pointmap[1, 0] = False
    return torch_policy.tensors(arrays)


def make_noise_and_times(batch):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(3, *batch.actions[:, 0].shape, generator=generator)
    return noise, torch.rand(noise.shape[:2], generator=generator)


@torch.no_grad()
def test_actions_match_the_pytorch_model(torch_policy, static_model, batch):
    noise = make_noise_and_times(batch)[0][0]
    expected = torch_policy.model(batch, noise)
    torch.testing.assert_close(static_model.sample_actions(batch, noise), expected, rtol=0, atol=1e-4)


def test_loss_and_gradients_match_the_pytorch_model(torch_policy, static_model, batch):
    names, parameters = zip(*torch_policy.model.named_parameters(), strict=True)
    actual = static_model.compute_loss(batch, *make_noise_and_times(batch))
    expected = torch_policy.model.loss(batch, *make_noise_and_times(batch))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    actual_gradients = torch.autograd.grad(actual, parameters, materialize_grads=True)
    expected_gradients = torch.autograd.grad(expected, parameters, materialize_grads=True)
    for name, actual, expected in zip(names, actual_gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() <= 1e-3 * expected.norm() + 1e-6, name


def test_staged_inputs_give_the_actions_of_the_pytorch_policy(torch_policy, static_model):
    settings = dataclasses.replace(SETTINGS, tokens=300)
    observation = make_observation(torch_policy.processor, settings)
    actual = PredictTask(torch_policy.spec, static_model, settings).act(observation, seed=3)
    np.testing.assert_allclose(actual, torch_policy.act(observation, seed=3), atol=1e-4)


def test_no_operator_prevents_graph_capture(torch_policy, static_model, batch):
    class OperatorRecorder(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.uncapturable = set()

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.overloadpacket.__name__
            has_boolean_index = name in ("index", "index_put_") and any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
            if has_boolean_index or name in (
                "_local_scalar_dense",
                "nonzero",
                "masked_scatter",
                "lift_fresh",
            ):
                self.uncapturable.add(name)
            return operator(*args, **(kwargs or {}))

    noise, times = make_noise_and_times(batch)
    with OperatorRecorder() as static_recorder:
        static_model.sample_actions(batch, noise[0])
        static_model.compute_loss(batch, noise, times)
    with OperatorRecorder() as reference_recorder:
        torch_policy.model.loss(batch, noise, times)
    assert not static_recorder.uncapturable
    assert {"masked_scatter", "lift_fresh", "index"} <= reference_recorder.uncapturable


def test_each_region_compiles_once_for_the_shallow_and_the_full_model(torch_policy, batch):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    compile_region = functools.partial(torch.compile, backend=record_graph, dynamic=False, fullgraph=True)
    full_spec = torch_policy.spec
    torch.compiler.reset()
    for spec in (pytorch_baseline._make_shallow_spec(full_spec), full_spec):
        model = pytorch_baseline._make_random_model(spec, torch.float32, torch.device("cpu"))
        static_model = StaticModel(model, spec.images.canvas, REFERENCE_KERNELS, compile_region)
        static_model.compute_loss(batch, *make_noise_and_times(batch))
        assert len(graphs) == 8  # Five layer functions and three expert block types.
    torch.compiler.reset()


def test_a_delta_rule_with_a_wrong_gradient_is_rejected(torch_policy, batch):
    def apply_delta_rule(query, key, value, log_decay, beta, normalize):
        doubled_gradient = 2 * log_decay - log_decay.detach()
        return REFERENCE_KERNELS.apply_delta_rule(
            query, key, value, doubled_gradient, beta, normalize=normalize
        )

    kernels = dataclasses.replace(REFERENCE_KERNELS, apply_delta_rule=apply_delta_rule)
    config = torch_policy.spec.architecture.text
    with pytest.raises(ArithmeticError, match="log_decay gradient"):
        validate_delta_rule(kernels, config, batch.tokens, torch.float32, normalize=True)


@pytest.mark.parametrize("task_name", ["predict", "gradient"])
@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_the_measurement_describes_what_ran(task_name, mode, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    results = getattr(pytorch_baseline, f"prepare_{task_name}")(SETTINGS, mode)()
    description = results[f"pytorch_{mode}_{task_name}"].description
    assert "reference delta rule" in description
    assert "no CUDA graph" in description
    assert ("not compiled" in description) == (mode == "eager")


def test_an_unknown_mode_is_rejected():
    with pytest.raises(InputError, match="'fast'"):
        pytorch_baseline.prepare_predict(SETTINGS, "fast")
