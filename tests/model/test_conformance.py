"""The network against the authors' code, at the tolerances of `tests/data/README.md`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pmvla_jax
from pmvla_jax.checkpoints.safetensors_weights import split
from pmvla_jax.formats.tensor_names import TIED_HEAD, parameter_table
from pmvla_jax.inputs.batch import Budgets
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.params import flatten, unflatten
from pmvla_jax.model.vla import PointmapVLA
from pmvla_jax.training.objectives import flow_errors
from tests.golden import OFF_THE_KINK, case_examples
from tests.support import TINY, close

INFERENCE = ["single", "padded", "missing_view", "partly_invalid", "no_pointmap"]
ROWS, TOKENS = 3, 224  # Every case is padded to one shape, which compiles once.


@pytest.fixture(scope="module")
def model(tiny):
    return PointmapVLA(tiny.spec.architecture, ExecutionConfig("float32"))


def padded_batch(policy, case):
    rows = [[example] for example in case_examples(policy.processor, case)]
    return policy.processor.collator.collate(rows + [[]] * (ROWS - len(rows)), Budgets(TOKENS, 2, 1))


def padded(array):
    return np.concatenate([array, np.zeros((ROWS - len(array), *array.shape[1:]), array.dtype)])


@functools.partial(jax.jit, static_argnums=0)
def everything(model, params, batch, starts, times):
    def run(vla):
        features = vla(batch)
        layers = jnp.stack(features.layers, axis=1).reshape(-1, *features.final.shape)
        return {
            "towers": vla.encode_images(batch),
            "hidden": jnp.concatenate([vla.embed_inputs(batch)[None], layers[:-1], features.final[None]]),
            "before_norm": layers[-1],
            "logits": vla.backbone.compute_logits(features.final),
            "velocities": vla.predict_velocity(batch, features, starts, times)[:, 0],
            "actions": vla.sample_actions(batch, starts[:, :, 0])[:, 0],
        }

    return model.apply({"params": params}, method=run)


@pytest.mark.parametrize("name", INFERENCE)
def test_every_stage_of_inference(name, cases, policy, model, tiny_params):
    case = cases[name]
    rows, length = case["input_ids"].shape
    real = case["attention_mask"].astype(bool)
    batch = padded_batch(policy, case)
    np.testing.assert_array_equal(batch.tokens[:rows, -length:], case["input_ids"])
    np.testing.assert_array_equal(batch.segments[:rows, -length:] > 0, real)
    np.testing.assert_array_equal(batch.positions[:rows, -length:].transpose(2, 0, 1), case["position_ids"])
    np.testing.assert_array_equal(batch.has_pointmap[:rows], case["view_used"])
    for row in range(rows):
        text = batch.prompt_text[row][batch.prompt_text[row] < TOKENS] - (TOKENS - length)
        np.testing.assert_array_equal(text, np.flatnonzero(case["text_mask"][row]))

    starts = case["noise"] + np.cumsum([0 * case["noise"], *case["velocities"][:3]], axis=0) / 4
    times = np.broadcast_to(case["time_buckets"] / 1000, (ROWS, 1, 4))
    out = jax.device_get(everything(model, tiny_params, batch, padded(starts.swapaxes(0, 1))[:, None], times))
    close(out["towers"][0][:rows], case["rgb_tokens"], 5e-5)
    close(out["towers"][1][:rows], case["pointmap_tokens"], 5e-5)
    close(out["hidden"][:, :rows, -length:][:, real], case["hidden_states"][:, real], 2e-3)
    asked = real[:, case["logit_positions"]]
    close(out["logits"][:rows, -length:][:, case["logit_positions"]][asked], case["logits"][asked], 5e-3)
    close(out["velocities"][:rows].swapaxes(0, 1), case["velocities"], 1e-4)
    close(out["actions"][:rows], case["actions"], 1e-4)
    if name == "single":
        close(out["before_norm"][:1, -length:], case["last_layer_before_norm"], 2e-3)


def test_inside_the_expert(cases, policy, model, tiny_params):
    case = cases["single"]
    batch = policy.collate(case_examples(policy.processor, case))
    starts = case["noise"] + np.cumsum([0 * case["noise"], *case["velocities"][:3]], axis=0) / 4
    times = case["time_buckets"][None, None] / 1000

    def run(vla):
        return vla.predict_velocity(batch, vla(batch), starts.swapaxes(0, 1)[:, None], times)

    inside = jax.jit(
        lambda params: model.apply({"params": params}, method=run, capture_intermediates=True)[1]
    )(tiny_params)["intermediates"]["expert"]
    close(inside["time_encoder"]["__call__"][0][0].swapaxes(0, 1), case["time_embeddings"], 1e-4)
    state = inside["state_encoder"]["__call__"][0]
    actions = inside["action_encoder"]["__call__"][0][0, 0] + tiny_params["expert"]["positions"][:8]
    close(np.broadcast_to(state[0], (4, 64)), case["expert_inputs"][:, 0, 0], 1e-4)
    close(actions, case["expert_inputs"][:, 0, 1:], 1e-4)
    blocks = np.stack(inside["groups"]["__call__"][0][1], axis=1)[:, :, 0, 0]
    blocks = blocks.reshape(-1, *blocks.shape[2:])
    close(blocks.swapaxes(0, 1), case["expert_blocks"][:, :, 0], 2e-3)
    projected = inside["context"]["stack"]["block_0"]["projection"]["__call__"][0][0]
    close(projected[0], case["projected_0"][0, case["image_mask"][0].astype(bool)], 2e-3)


def predict(policy, case):
    return policy.predict(
        images=case["images"],
        pointmaps=case["pointmap"],
        valid=case["pointmap_valid"],
        instructions=case["instruction"],
        state=case["state"],
        noise=case["noise"],
    )


@pytest.mark.parametrize("name", INFERENCE)
def test_the_whole_path_from_raw_images(name, cases, policy):
    close(predict(policy, cases[name]), cases[name]["actions"], 5e-3)


def test_the_unrolled_policy_from_processed_images(cases, policy):
    case = cases["padded"]
    close(policy.run(case_examples(policy.processor, case), case["noise"]), case["actions"], 1e-4)


def test_the_accelerators_inference_path(cases, tiny):
    """Its towers are stacked, and its GELU has another form."""
    policy = pmvla_jax.Policy.load(tiny, "float32", platform="gpu")
    assert "towers" in policy.params
    case = cases["missing_view"]
    close(policy.run(case_examples(policy.processor, case), case["noise"]), case["actions"], 1e-4)


def test_bfloat16_stays_near(cases):
    policy = pmvla_jax.load_policy(TINY)
    for name in INFERENCE:
        assert np.sqrt(np.mean((predict(policy, cases[name]) - cases[name]["actions"]) ** 2)) < 0.03, name


@pytest.mark.parametrize("remat", ["none", "products", pytest.param("full", marks=pytest.mark.slow)])
def test_loss_and_gradients(remat, cases, policy, tiny, tiny_params):
    case, model = cases["train"], PointmapVLA(tiny.spec.architecture, ExecutionConfig("float32", remat))
    batch = policy.collate(case_examples(policy.processor, case))._replace(
        actions=case["target_actions"][:, None]
    )
    noise = case["noise"].reshape(8, 2, 1, 8, 10).transpose(1, 2, 0, 3, 4)
    times = case["times"].reshape(8, 2, 1).transpose(1, 2, 0)

    def loss(params):
        errors = flow_errors(model, params, batch, model.apply({"params": params}, batch), noise, times)
        return errors.mean(), errors

    params = flatten(tiny_params)
    params["expert/decoder/up/bias"] = params["expert/decoder/up/bias"] + OFF_THE_KINK
    (value, errors), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(unflatten(params))
    close(value, case["loss"], 2e-5)
    wanted = np.abs(
        case["velocity"].reshape(8, 2, 8, 10) - case["target_actions"] + case["noise"].reshape(8, 2, 8, 10)
    )
    close(np.sqrt(errors[:, 0]).swapaxes(0, 1), wanted, 1e-4)

    leaves = flatten(jax.device_get(gradients))
    named = dict(
        pair for entry in parameter_table(model.architecture) for pair in split(entry, leaves[entry.path])
    )
    assert set(case["grad_names"]) - {TIED_HEAD} == set(named)
    for name, norm in zip(case["grad_names"], case["grad_norms"], strict=True):
        if name != TIED_HEAD:
            np.testing.assert_allclose(np.linalg.norm(named[name]), norm, rtol=5e-4, atol=1e-6, err_msg=name)
    whole = {key.removeprefix("grad/"): value for key, value in case.items() if key.startswith("grad/")}
    assert len(whole) == 20
    for name, value in whole.items():
        assert np.linalg.norm(named[name] - value) <= 5e-4 * np.linalg.norm(value), name
    total = np.sqrt(sum(np.sum(np.square(leaf, dtype=np.float64)) for leaf in leaves.values()))
    np.testing.assert_allclose(total, case["global_grad_norm"], rtol=5e-4)
