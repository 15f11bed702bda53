import json

import numpy as np
import pytest
from PIL import Image

from pmvla_jax.checkpoints.sources import open_checkpoint
from pmvla_jax.geometry import pointmap
from pmvla_jax.simulation.tabletop import SIDE, Tabletop
from tests.support import close, metrics, pmvla


def play(world, change=lambda action: action):
    while not world.done:
        world.step(change(world.expert_plan()[0]))
    return world.succeeded


@pytest.mark.parametrize("seed", range(5))
def test_the_expert_succeeds_and_a_miss_does_not(seed):
    world = Tabletop()
    world.reset(seed)
    assert play(world)
    assert world.boxes()[0][1].centre[2] > SIDE
    for error in ([0, 0.1, 0, 0], [0, 0, 0, -1], [0, 0, 0.05, 0]):
        world.reset(seed)
        assert not play(world, lambda action, error=error: action + error)


def test_cameras_move_and_their_pointmaps_show_the_true_boxes():
    world, poses = Tabletop(), set()
    for seed in range(5):
        world.reset(seed)
        for view in world.observe().views:
            points, _ = pointmap(view.depth, view.intrinsics, view.camera_to_base)
            coloured = np.ptp(view.image, axis=-1) > 50
            assert np.any([box.contains(points[coloured], 1e-3) for _, box in world.boxes()], axis=0).all()
            close(points[(view.image == 127).all(-1)][:, 2], 0, 1e-5)
            poses.add(view.camera_to_base.tobytes())
    assert len(poses) == 10


@pytest.mark.slow
def test_the_quick_demo_runs_every_step(tmp_path):
    pmvla("demo", "--workdir", tmp_path, "--quick", cwd=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert {"success_rate", "untrained_success_rate", "episodes", "seconds"} <= result.keys()
    assert metrics(tmp_path / "quick/stage1", "action_token_loss")
    assert all(
        metrics(tmp_path / "quick/stage2", term) for term in ("answer_loss", "action_token_loss", "flow_loss")
    )
    assert open_checkpoint(tmp_path / "quick/export").spec.embodiment().name == "tabletop"
    assert Image.open(tmp_path / "rollouts.png").height > 500
