"""`pmvla eval` in the built-in world, and the simulators' geometry against the authors' clients."""

import json
import types

import numpy as np
import pytest
from PIL import Image

from pmvla_jax.evaluation.protocols import BENCHMARKS
from pmvla_jax.evaluation.reports import interval
from pmvla_jax.evaluation.rollouts import noise_seed
from pmvla_jax.formats.embodiment import ROBOCASA
from pmvla_jax.geometry import pointmap
from pmvla_jax.geometry.cameras import pose_matrix
from pmvla_jax.geometry.rotations import quaternion_to_matrix
from pmvla_jax.inputs.actor import Actor
from pmvla_jax.model.params import flatten
from pmvla_jax.policies.fingerprint import compute_fingerprint
from pmvla_jax.serving.server import Server, Settings
from pmvla_jax.simulation import libero, robosuite_cameras
from pmvla_jax.simulation.tabletop import SIDE, Tabletop
from pmvla_jax.training.recipe import load_recipe
from pmvla_jax.training.startup import open_run
from tests.support import cli, close, micro, refusal, within_a_float16_step

ABOUT = {"checkpoint": "one", "dtype": "float32", "rotary": "exact", "jax": "none"}


class RedPicker(Actor):
    """Lifts the red block whatever it is told, from the pointmaps, with the noise as a small error."""

    def sample(self, batch, noise):
        state_scaler, scaler = self.processor.scalers("tabletop")
        chunks = []
        for images, points, state in zip(
            batch.images, batch.pointmaps, state_scaler.restore(batch.state[:, 0]), strict=True
        ):
            red = (images[..., 0] > 200) & (images[..., 1] < 60) & (points[..., 2] > 0.9 * SIDE)
            x, y = points[red][:, :2].mean(axis=0, dtype=np.float32) if red.any() else (0.1, 0.4)
            chunks.append([[x, y, 0.21 if state[3] > 0.5 else SIDE, 1]] * 3)
        return scaler.unclipped(np.array(chunks)) + 0.01 * noise


@pytest.fixture(scope="module")
def picker(tabletop):
    return RedPicker(open_run(load_recipe("demo:stage2", micro(tabletop)), None).rows.processor.spec)


def command(url, folder, *more):
    return ["eval", url, "--benchmark", "tabletop", "--workdir", folder, "--episodes", 12, *more]


def episodes(folder):
    return sorted((folder / "episodes.jsonl").read_text().splitlines())


def test_results_resume_and_do_not_depend_on_workers(picker, tmp_path, capsys):

    with Server(picker, Settings(), ABOUT).in_background() as url:
        cli(*command(url, tmp_path / "whole", "--workers", 3))
        cli(*command(url, tmp_path / "parts", "--workers", 1, "--only", "unseen"))
        with open(tmp_path / "parts/episodes.jsonl", "a") as lines:
            lines.write('{"key": "cut sho')
        cli(*command(url, tmp_path / "parts", "--workers", 1))
        assert "12 of 12" in capsys.readouterr().err.splitlines()[-1]
        cli(*command(url, tmp_path / "blind", "--block", 0, 1, "--videos", 0))
        assert "block was []" in refusal(capsys, *command(url, tmp_path / "whole", "--block", 0))
        assert "needs a state of 18" in refusal(
            capsys, "eval", url, "--benchmark", "robocasa", "--workdir", tmp_path / "other"
        )
    assert episodes(tmp_path / "whole") == episodes(tmp_path / "parts")

    world, wanted = Tabletop(), []
    for trial in BENCHMARKS["tabletop"].trials(episodes=12):
        world.begin(trial)
        wanted.append("red" in world.instruction())
    summary = json.loads((tmp_path / "whole/summary.json").read_text())
    assert 0 < summary["success_rate"] == np.mean(wanted)
    assert (summary["episodes"], summary["partial"], summary["checkpoint"]) == (24, True, "one")
    assert summary["versions"]["mujoco"] == "3.3.2"
    assert "**Partial:** 24 episodes" in (tmp_path / "whole/report.md").read_text()
    assert Image.open(tmp_path / "whole" / summary["videos"][0]).n_frames > 1
    assert json.loads((tmp_path / "blind/summary.json").read_text())["success_rate"] == 0

    with Server(picker, Settings(), ABOUT | {"checkpoint": "two"}).in_background() as url:
        assert "checkpoint was one" in refusal(capsys, *command(url, tmp_path / "whole"))


def test_a_fingerprint_follows_the_weights(tiny, tiny_params):
    flat_params = flatten(tiny_params)
    path = "backbone/groups/stack/layer_1/mlp_norm/scale"
    changed = flat_params | {path: flat_params[path][:, ::-1]}
    assert compute_fingerprint(tiny.spec, changed) != compute_fingerprint(tiny.spec, flat_params)


def test_intervals_and_seeds(golden):
    close(interval(45, 50), [0.7864, 0.9565], 1e-4)
    assert [noise_seed(*row) for row in golden["noise_seed_in"].tolist()] == golden["noise_seed_out"].tolist()
    assert len(BENCHMARKS["robocasa"].trials()) == 24 * 50 * 3


@pytest.mark.parametrize("name", ["libero", "robocasa"])
def test_observations_match_the_authors_clients(name, golden):
    extent, near, far = golden["sim_extent_znear_zfar"]
    space = types.SimpleNamespace
    model = space(
        camera_name2id=int,
        cam_fovy=golden["sim_fovy_deg"],
        stat=space(extent=extent),
        vis=space(map=space(znear=near, zfar=far)),
    )
    sim = space(model=model, data=space(cam_xmat=golden["sim_cam_xmat"], cam_xpos=golden["sim_cam_xpos"]))
    turn = golden["sim_base_xmat"] if name == "libero" else quaternion_to_matrix(golden["sim_base_quat_xyzw"])
    for camera, buffer in enumerate(golden["sim_depth_buffer"]):
        np.testing.assert_allclose(
            robosuite_cameras.metres(sim, buffer), golden["sim_depth_m"][camera], rtol=1e-5
        )
        view = robosuite_cameras.view(
            sim,
            camera,
            None,
            buffer,
            pose_matrix(turn, golden["sim_base_position"]),
            mirrored=name == "libero",
        )
        view = view.within(ROBOCASA.depth_range if name == "robocasa" else None)
        points, valid = pointmap(view.depth, view.intrinsics, view.camera_to_base)
        np.testing.assert_array_equal(valid, golden[f"sim_{name}_valid"][camera])
        within_a_float16_step(points, golden[f"sim_{name}_pointmap"][camera])


@pytest.mark.parametrize(
    ("suffix", "kind"),
    [
        ("on_the_table_center", None),
        ("tb_6", "background"),
        ("view_0_0_100_0_0_initstate_1", "robot"),
        ("view_0_0_100_2_352_initstate_0", "camera"),
        ("language_1_view_0_0_100_0_0_initstate_0", "language"),
        ("view_0_0_100_0_0_initstate_0_noise_3", "noise"),
        ("level5_sample4", "layout"),
        ("light_1", "light"),
    ],
)
def test_a_tasks_name_gives_its_perturbation(suffix, kind):
    assert libero.perturbation(f"pick_up_the_bowl_{suffix}") == kind
