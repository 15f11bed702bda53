"""RoboCasa's kitchen, through the Gymnasium environments of the authors' fork."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from pmvla_jax.errors import InputError
from pmvla_jax.formats.embodiment import ROBOCASA
from pmvla_jax.geometry.cameras import pose_matrix
from pmvla_jax.geometry.rotations import quaternion_to_matrix, quaternion_to_r6
from pmvla_jax.inputs.commands import to_commands
from pmvla_jax.inputs.observation import Observation
from pmvla_jax.simulation import robosuite_cameras as cameras
from pmvla_jax.simulation.worlds import Trial

TASKS = (
    "PnPMicrowaveToCounter", "PnPCounterToMicrowave", "TurnOffStove", "CoffeeSetupMug", "PnPCabToCounter",
    "PnPCounterToCab", "PnPCounterToSink", "PnPCounterToStove", "PnPStoveToCounter", "PnPSinkToCounter",
    "OpenDoubleDoor", "TurnOnMicrowave", "CoffeeServeMug", "OpenSingleDoor", "TurnOnStove", "TurnSinkSpout",
    "OpenDrawer", "TurnOffSinkFaucet", "CoffeePressButton", "CloseDoubleDoor", "TurnOnSinkFaucet",
    "TurnOffMicrowave", "CloseSingleDoor", "CloseDrawer",
)  # fmt: skip
LIMIT = 720
IMAGE_KEYS = ("video.res256_image_side_0", "video.res256_image_side_1", "video.res256_image_wrist_0")
_FIRST_SEED = 42 * 100_000


def make_kitchen(task: str) -> Any:
    try:
        importlib.import_module("robocasa.utils.gym_utils")  # Registers the environments.
    except ModuleNotFoundError as error:
        raise InputError("RoboCasa is not installed here; docs/reproducing.md has the command.") from error
    return importlib.import_module("gymnasium").make(
        f"robocasa_panda_omron/{task}_PandaOmron_Env", enable_render=True
    )


class RoboCasa:
    def __init__(self, make: Callable[[str], Any] = make_kitchen):
        self._make, self._task = make, ""
        self._env: Any = None
        self.succeeded = False

    @property
    def done(self) -> bool:
        return self.succeeded

    def begin(self, trial: Trial) -> int:
        """Every run plays the same scenes. Its seed changes only the policy's noise."""
        if trial.task != self._task:
            if self._env:
                self._env.close()
            self._env, self._task = self._make(trial.task), trial.task
        seed = _FIRST_SEED + trial.index
        self._env.unwrapped.env.rng = np.random.default_rng(
            seed
        )  # A seed for `reset` alone leaves the scene random.
        self._readings, _ = self._env.reset(seed=seed)
        self.succeeded = False
        return seed

    def step(self, action: Float[np.ndarray, "15"]) -> None:
        parts = np.split(to_commands(action, ROBOCASA), [3, 6, 7, 11])
        commands = {f"action.{group.name}": part for group, part in zip(ROBOCASA.action, parts, strict=True)}
        self._readings, *_, info = self._env.step(commands)
        self.succeeded |= bool(info["success"])

    def observe(self) -> Observation:
        import cv2  # RoboCasa brings it, and the authors' figures rest on its area filter.

        readings, sim, views = self._readings, self._env.unwrapped.env.sim, []
        base = pose_matrix(
            quaternion_to_matrix(readings["state.base_rotation"]), readings["state.base_position"]
        )
        for camera, key in zip(ROBOCASA.cameras, IMAGE_KEYS, strict=True):
            _, buffer = sim.render(
                cameras.DEPTH_SIDE, cameras.DEPTH_SIDE, camera_name=camera.name, depth=True
            )
            image = cv2.resize(readings[key], cameras.POLICY_SIZE, interpolation=cv2.INTER_AREA)
            views.append(cameras.view(sim, camera.name, image, buffer, base, mirrored=False))
        parts = [(readings[f"state.{group.name}"], group.size) for group in ROBOCASA.state]
        state = np.concatenate([quaternion_to_r6(values) if size == 6 else values for values, size in parts])
        return Observation(views, state, str(readings["annotation.human.action.task_description"]))
