import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pmvla_jax import InputError
from pmvla_jax.data.discovery import discover
from pmvla_jax.evaluation import open_loop
from pmvla_jax.geometry.rotations import FORM_SIZES, from_matrix, to_matrix
from pmvla_jax.inputs.robot_frames import RobotInterface
from tests import synthetic
from tests.pipeline.datasets import robot_path
from tests.support import DATA, close


def live_frame(episode, step):
    state, _, views = synthetic.moment(episode, step)
    frame = {f"observation.images.{name}": image for name, (image, _) in views.items()}
    return (
        frame
        | {f"observation.depth.{name}": depth for name, (_, depth) in views.items()}
        | {"observation.state": state}
    )


def test_a_live_frame_gives_what_its_recording_gave_and_actions_return_to_their_columns(tmp_path):
    document = synthetic.robot_file()
    document["action"]["gripper"] |= {"scale": 2, "offset": -1}
    path = robot_path(tmp_path, document)
    (store,), interface, frame = (
        discover(DATA / "lerobot_v30_image", str(path)),
        RobotInterface(path),
        live_frame(0, 6),
    )
    observation, episode = interface.observation(frame, "push"), store.episode(0)
    close(observation.state, episode.state[6], 0)
    for live, recorded in zip(observation.ordered_views, store.views(0, 6), strict=True):
        close(live.pointmap()[0], recorded.pointmap()[0], 2e-3)

    command, stored = interface.command(episode.actions[6], frame), synthetic.moment(0, 6)[1]
    close(np.r_[command["position"], command["gripper"]], stored[[0, 1, 2, 6]], 1e-6)
    close(
        *(Rotation.from_euler("xyz", angles).as_matrix() for angles in (command["rotation"], stored[3:6])),
        1e-6,
    )


@pytest.mark.parametrize("form", FORM_SIZES)
def test_every_rotation_form_comes_back(form):
    matrices = Rotation.random(50, rng=0).as_matrix()
    close(to_matrix(from_matrix(matrices, form), form), matrices, 1e-9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda depth: np.uint16(1000 * depth), "whole numbers"),
        (lambda depth: 1000 * depth, "beyond 6.5 m"),
    ],
)
def test_live_depth_in_another_unit_is_refused(change, cause, tmp_path):
    frame = live_frame(0, 0)
    frame["observation.depth.hand"] = change(frame["observation.depth.hand"])
    with pytest.raises(InputError, match=f"Camera hand: .*{cause}"):
        RobotInterface(robot_path(tmp_path)).observation(frame, "push")


def test_open_loop_puts_each_chunk_at_its_own_steps(tmp_path):
    (store,) = discover(DATA / "lerobot_v21", str(robot_path(tmp_path, synthetic.robot_file(depth=False))))
    episode, names = store.episode(1), [f"$a_{{{index}|" for index in range(10)]

    def act(observation, seed):
        return episode.chunk(np.abs(episode.state - observation.state).sum(axis=1).argmin(), 4)[0] + 0.25

    replay = open_loop.replay(store, 1, act, "$x^")
    assert replay.starts == [0, 4, 8]
    errors = open_loop.errors([replay], names)
    close([row["error"] for row in errors.values()], 0.25, 1e-6)
    open_loop.draw(replay, names, tmp_path / "plot.png")
    assert open_loop.markdown({"episodes": 1, "dimensions": errors, "plots": []}).count("|") == 4 * 12
