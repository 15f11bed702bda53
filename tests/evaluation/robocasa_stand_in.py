"""The RoboCasa adapter on its robot in robosuite 1.5.2's Lift, with the base moving.

The stand-in has the fork's keys, and lends its two fixed cameras to the views that the kitchen mounts.
"""

import types

import numpy as np
import robosuite

from pmvla_jax.geometry import pointmap
from pmvla_jax.geometry.rotations import r6_to_matrix
from pmvla_jax.simulation.robocasa import IMAGE_KEYS, RoboCasa
from pmvla_jax.simulation.worlds import Trial

CAMERAS = {
    "robot0_agentview_left": "agentview",
    "robot0_agentview_right": "sideview",
    "robot0_eye_in_hand": "robot0_eye_in_hand",
}
STATE = {
    "base_position": "robot0_base_pos",
    "base_rotation": "robot0_base_quat",
    "end_effector_position_relative": "robot0_base_to_eef_pos",
    "end_effector_rotation_relative": "robot0_base_to_eef_quat",
    "gripper_qpos": "robot0_gripper_qpos",
}


class StandIn:
    def __init__(self, task):
        self.lift = robosuite.make(
            "Lift", robots="PandaOmron", use_camera_obs=False, hard_reset=False, ignore_done=True
        )
        sim = self.lift.sim
        model = types.SimpleNamespace(stat=sim.model.stat, vis=sim.model.vis, cam_fovy=sim.model.cam_fovy)
        model.camera_name2id = lambda name: sim.model.camera_name2id(CAMERAS[name])

        def render(*size, camera_name, **options):
            return sim.render(*size, camera_name=CAMERAS[camera_name], **options)

        self.env, self.unwrapped = (
            types.SimpleNamespace(sim=types.SimpleNamespace(model=model, data=sim.data, render=render)),
            self,
        )

    def reset(self, seed):
        return self._readings(self.lift.reset()), {}

    def step(self, commands):
        position, rotation, gripper, motion, mode = commands.values()
        parts = {
            "right": np.r_[position, rotation],
            "right_gripper": np.sign(gripper - 0.5),
            "base": motion[:3],
            "torso": motion[3:],
        }
        action = self.lift.robots[0].create_action_vector(parts | {"base_mode": np.sign(mode[0] - 0.5)})
        return (
            self._readings(self.lift.step(action)[0]),
            0,
            False,
            False,
            {"success": self.lift._check_success()},
        )

    def _readings(self, raw):
        images = {key: np.zeros((256, 256, 3), np.uint8) for key in IMAGE_KEYS}
        return (
            images
            | {f"state.{name}": raw[key] for name, key in STATE.items()}
            | {"annotation.human.action.task_description": "lift"}
        )


def main():
    made = []
    world = RoboCasa(lambda task: made.append(StandIn(task)) or made[0])
    world.begin(Trial("kitchen", "Lift", 0, 720, 0))
    before = world.observe()
    for _ in range(25):
        world.step(np.array([0, 0, 0, 1, 0, 0, 0, 1, 0, 0, -0.6, 0.3, 0.5, 0, 1], np.float32))
    after, sim = world.observe(), made[0].lift.sim
    moved, turned = (
        np.linalg.norm(after.state[:3] - before.state[:3]),
        np.abs(after.state[3:7] - before.state[3:7]).max(),
    )
    assert moved > 0.1 and turned > 0.05, (moved, turned)

    # The simulator's own frames say where the cube is for the robot, and the pointmaps have to show it there.
    site = sim.model.site_name2id("mobilebase0_center")
    cube = (sim.data.get_body_xpos("cube_main") - sim.data.site_xpos[site]) @ sim.data.site_xmat[
        site
    ].reshape(3, 3)
    for view in after.views[:2]:
        points, _ = pointmap(view.depth, view.intrinsics, view.camera_to_base)
        assert (points[np.linalg.norm(points - cube, axis=-1) < 0.04][:, 2] > cube[2]).sum() > 10
    # The wrist camera stays where it is mounted on the hand.
    wrist = [
        (seen.views[2].camera_to_base[:3, 3] - seen.state[7:10]) @ r6_to_matrix(seen.state[10:16])
        for seen in (before, after)
    ]
    assert np.linalg.norm(wrist[0] - wrist[1]) < 0.02, wrist
    assert after.state.shape == (18,) and after.views[0].image.shape == (224, 224, 3)
    made[0].lift.close()
    print(f"The base moved {moved:.2f} m, and the pointmaps stayed in its frame.")


if __name__ == "__main__":
    main()
