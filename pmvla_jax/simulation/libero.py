"""LIBERO and LIBERO-Plus, read without their `benchmark` module, which needs PyTorch."""

import ast
import atexit
import contextlib
import importlib
import importlib.util
import json
import os
import re
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.embodiment import LIBERO
from pmvla_jax.formats.plain_pickles import unpickle
from pmvla_jax.geometry.cameras import pose_matrix
from pmvla_jax.geometry.rotations import quaternion_to_r6
from pmvla_jax.inputs.commands import libero_controls
from pmvla_jax.inputs.images import resize
from pmvla_jax.inputs.observation import Observation
from pmvla_jax.simulation import robosuite_cameras as cameras
from pmvla_jax.simulation.worlds import Trial

LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520}
# What a LIBERO-Plus task's name ends in. The first match counts.
PERTURBATIONS = {
    "language": r"_language_\d",
    "noise": r"_noise_\d",
    "robot": r"_initstate_[1-9]",
    "camera": r"_view_\d",
    "light": r"_light_\d",
    "layout": r"_add_\d|_level\d",
    "background": r"_(table|tb)_\d",
}
_CAMERAS = ("agentview", "robot0_eye_in_hand")
_NOISES = ("motion_blur", "gaussian_blur", "zoom_blur", "fog", "glass_blur")  # Ten strengths each.
_SETTINGS = contextlib.ExitStack()  # LIBERO reads its config for as long as the process lives.
atexit.register(_SETTINGS.close)
_SETTLING_STEPS, _REST = 10, np.array([0, 0, 0, 0, 0, 0, -1.0])


def perturbation(task: str) -> str | None:
    return next((name for name, pattern in PERTURBATIONS.items() if re.search(pattern, task)), None)


class Installation:
    """The official LIBERO-Plus is also called `libero`, so the two need an environment each."""

    def __init__(self, plus: bool):
        for self.package in ("liberoplus", "libero") if plus else ("libero",):
            if (spec := importlib.util.find_spec(self.package)) and spec.submodule_search_locations:
                self.folder = Path(next(iter(spec.submodule_search_locations))) / self.package
                source = (self.folder / "benchmark" / "libero_suite_task_map.py").read_text()
                self.tasks: dict[str, list[str]] = ast.literal_eval(source.partition("=")[2].strip())
                if any(map(perturbation, self.tasks["libero_spatial"])) == plus:
                    return
        raise InputError(f"{'LIBERO-Plus' if plus else 'LIBERO'} is not installed; see docs/reproducing.md.")

    def initial_states(self, suite: str, task: str) -> Float[np.ndarray, "N size"]:
        folder = self.folder / "init_files"
        if perturbation(task) == "layout":
            path = folder / "libero_newobj" / suite / f"{task}.pruned_init"
        else:
            path = (
                folder / suite / (re.sub(r"_(language|view|light|table|tb)_\d.*", "", task) + ".pruned_init")
            )
        with blaming(path, OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return np.atleast_2d(
                unpickle(archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl"))))
            )

    def wrappers(self) -> Any:
        """Its module of environments. Without a config, LIBERO would ask questions on import."""
        paths = {
            "benchmark_root": "",
            "bddl_files": "bddl_files",
            "init_states": "init_files",
            "assets": "assets",
        }
        settings = _SETTINGS.enter_context(tempfile.TemporaryDirectory())
        Path(settings, "config.yaml").write_text(
            json.dumps({key: str(self.folder / part) for key, part in paths.items()})
        )
        os.environ["LIBERO_CONFIG_PATH"] = settings
        return importlib.import_module(f"{self.package}.{self.package}.envs.env_wrapper")


class Libero:
    def __init__(self, plus: bool = False):
        self._installed, self._task = Installation(plus), ("", "")
        self._wrappers = self._installed.wrappers()
        self._wrapper: Any = None
        self.succeeded = False

    @property
    def done(self) -> bool:
        return self.succeeded

    @property
    def env(self) -> Any:
        return self._wrapper.env

    def begin(self, trial: Trial) -> int:
        if (trial.suite, trial.task) != self._task:
            self._build(trial.suite, trial.task)
        # Initial states leave out the furniture, which a reset places with NumPy's global generator.
        seed = zlib.crc32(trial.key.encode())
        self.env.seed(seed)
        while True:  # The wrapper's own reset would retry any error for ever.
            try:
                self.env.reset()
                break
            except self._wrappers.RandomizationError:
                continue
        self._wrapper.set_init_state(self._states[trial.index % len(self._states)])
        for _ in range(_SETTLING_STEPS):
            self.control(_REST)
        self.succeeded = False
        return seed

    def step(self, action: Float[np.ndarray, "10"]) -> None:
        self.control(libero_controls(action, LIBERO))

    def control(self, command: Float[np.ndarray, "7"]) -> None:
        self.readings, _, done, _ = self.env.step(command)
        self.succeeded = bool(done)

    def observe(self) -> Observation:
        sim, views = self.env.sim, []
        base = pose_matrix(sim.data.get_body_xmat("robot0_base"), sim.data.get_body_xpos("robot0_base"))
        for camera in _CAMERAS:
            image, buffer = sim.render(cameras.DEPTH_SIDE, cameras.DEPTH_SIDE, camera_name=camera, depth=True)
            image = self._corrupted(image) if camera == _CAMERAS[0] else image
            image = resize(
                np.ascontiguousarray(image[::-1, ::-1]), cameras.POLICY_SIZE, method=Image.Resampling.BILINEAR
            )
            views.append(cameras.view(sim, camera, image, buffer, base, mirrored=True))
        return Observation(views, self.state, self._instruction)

    @property
    def state(self) -> Float[np.ndarray, "11"]:
        position, turn, fingers = (
            self.readings[f"robot0_{name}"] for name in ("eef_pos", "eef_quat", "gripper_qpos")
        )
        return np.r_[position, quaternion_to_r6(turn), fingers]

    def _build(self, suite: str, task: str) -> None:
        if self._wrapper:
            self._wrapper.close()  # Of two environments in a process, the older renders wrongly.
        self._wrapper, self._task = None, ("", "")
        file = self._installed.folder / "bddl_files" / suite / f"{task}.bddl"
        with blaming(f"{task} needs LIBERO's assets", FileNotFoundError):
            self._wrapper = self._wrappers.OffScreenRenderEnv(
                bddl_file_name=str(file), use_camera_obs=False, hard_reset=False, ignore_done=True
            )
        self._task, self._states = (suite, task), self._installed.initial_states(suite, task)
        # The benchmark takes the instruction from the file's name, with any perturbation's suffix.
        from_name = re.sub(r"^[A-Z_]+SCENE\d+_", "", task).replace("_", " ")
        self._instruction = (
            self._wrapper.language_instruction if perturbation(task) == "language" else from_name
        )

    def _corrupted(self, image: np.ndarray) -> np.ndarray:
        """LIBERO-Plus adds its sensor noise in the wrapper's `step`, which renders every time."""
        if not (level := getattr(self._wrapper, "noise", 0)):
            return image
        kind, strength = divmod(level - 1, 10)
        with blaming(f"LIBERO-Plus's {_NOISES[kind]} needs NumPy 1", AttributeError, ValueError):
            return np.asarray(
                getattr(self._wrappers, _NOISES[kind])(Image.fromarray(image), severity=strength + 1),
                np.uint8,
            )
