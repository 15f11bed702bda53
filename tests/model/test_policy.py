import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import pmvla_jax
from pmvla_jax import InputError
from pmvla_jax.inputs.action_tokens import MalformedActionTokens, fit_files
from pmvla_jax.inputs.processor import Processor
from tests.support import case_observation, close


@pytest.fixture
def observation():
    return case_observation(np.random.default_rng(0), size=(256, 256))


def test_act_is_predict_in_the_robots_units(policy, observation):
    statistics, views = policy.spec.statistics["franka"], observation.views
    points, valid = zip(
        *(pmvla_jax.geometry.pointmap(v.depth, v.intrinsics, v.camera_to_base) for v in views), strict=True
    )
    normalised = policy.predict(
        images=[[view.image for view in views]],
        pointmaps=[points],
        valid=[valid],
        instructions=[observation.instruction],
        state=[(observation.state - statistics.state.mean) / statistics.state.std],
        noise=policy.noise(3)[None],
    )[0]
    low, high = np.array(statistics.action.min), np.array(statistics.action.max)
    close(policy.act(observation, seed=3), (normalised + 1) / 2 * (high - low) + low, 1e-5)
    assert np.abs(policy.act(observation, seed=4) - policy.act(observation, seed=3)).max() > 0.01


def test_views_go_by_name_in_any_order(policy, observation):
    named = {"wrist_image": observation.views[1], "primary_image": observation.views[0]}
    np.testing.assert_array_equal(
        policy.act(dataclasses.replace(observation, views=named)), policy.act(observation)
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"state": np.zeros(7)}, r"state has shape \(7,\), not \(11\)"),
        ({"state": np.full(11, np.nan)}, "NaN"),
        ({"state": None}, "state"),
        ({"views": []}, "2 cameras"),
        ({"views": {"front": None}}, "primary_image, wrist_image"),
    ],
)
def test_a_bad_observation_is_named(change, cause, policy, observation):
    with pytest.raises(InputError, match=cause):
        policy.act(dataclasses.replace(observation, **change))


def test_generated_action_tokens_decode_or_fail(tiny):
    chunk = np.random.default_rng(0).uniform(-1, 1, (8, 10))
    processor = Processor(dataclasses.replace(tiny.spec, fast_files=fit_files([chunk], 256), token_horizon=8))
    robot, ids = tiny.spec.embodiment(), [513 + token for token in processor.action_tokenizer.encode(chunk)]
    close(processor.decode_actions(ids, robot), processor.restore_actions(chunk, robot), 0.1)
    for bad in (ids[:-1], [*ids[:-1], 40], []):
        with pytest.raises(MalformedActionTokens):
            processor.decode_actions(bad, robot)


def test_importing_the_package_leaves_jax_out():
    code = "import sys, pmvla_jax, pmvla_jax.cli.main; "
    code += "pmvla_jax.geometry.pointmap; pmvla_jax.View; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
