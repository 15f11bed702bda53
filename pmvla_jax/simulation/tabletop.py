"""A small MuJoCo world: a suction tool has to lift the block that an instruction names.

Cameras move between episodes, and are ray cast, so no GL library is needed. The world's frame is the robot's
base frame.
"""

import os

import numpy as np
from jaxtyping import Float

from pmvla_jax.formats.embodiment import Camera, Embodiment, Group
from pmvla_jax.geometry.boxes import Box
from pmvla_jax.geometry.cameras import Pose, intrinsics_from_fov, look_at, pointmap
from pmvla_jax.inputs.observation import Observation, View
from pmvla_jax.simulation.worlds import Trial

os.environ.setdefault("MUJOCO_GL", "disable")
import mujoco

TABLETOP = Embodiment(
    name="tabletop",
    cameras=(Camera("left"), Camera("right")),
    state=(Group("position", 3, "mean_std", "metres, base frame"), Group("holding", 1, "mean_std", "1 or 0")),
    action=(
        Group("position", 3, "min_max", "target; metres, base frame"),
        Group("suction", 1, "min_max", "on above 0.5"),
    ),
)

COLOURS = {"red": (0.9, 0.1, 0.1), "green": (0.1, 0.9, 0.1), "blue": (0.1, 0.1, 0.9)}
BLOCKS = 3
SIDE = 0.11
STEP_LIMIT = 8
IMAGE_SIDE = 48
# How far each camera is from its usual bearing, in degrees. Recordings use the first range.
CAMERA_RANGES = {"seen cameras": (0, 20), "unseen cameras": (20, 45)}
_FIRST_TRIAL_SEED = 1_000_000  # Far above the seeds that are recorded.
_AIM = 0.06  # How far off centre a camera may look, in metres.
_AREA = np.array([[0.3, -0.25], [0.7, 0.25]])  # Where blocks stand: least and greatest (x, y).
_REACH = np.array([[0.1, -0.5, SIDE], [0.9, 0.5, 0.4]])
_HOVER, _LIFTED = 0.21, 0.05
_SUCTION_GAP = 0.025
_SUBSTEPS = 25

_BLOCK = '<body name="{0}"><freejoint/><geom type="box" size="{1} {1} {1}" mass="0.1"/></body>'
_WELD = '<weld body1="tool" body2="{}" active="false"/>'
_MODEL = f"""
<mujoco>
  <option timestep="0.02"/>
  <worldbody>
    <geom type="plane" size="2 2 0.1" rgba="0.5 0.5 0.5 1"/>
    <body name="tool" mocap="true">
      <geom type="cylinder" size="0.012 0.04" pos="0 0 0.04" rgba="0.1 0.1 0.1 1"
            contype="0" conaffinity="0"/>
    </body>
    {"".join(_BLOCK.format(index, SIDE / 2) for index in range(BLOCKS))}
  </worldbody>
  <equality>{"".join(map(_WELD.format, range(BLOCKS)))}</equality>
</mujoco>
"""
_FIRST_BLOCK = 2  # Among the bodies, and among the geoms.


class Tabletop:
    """An action moves the tool to a target, in 0.5 / `pace` seconds, and then switches the suction."""

    def __init__(self, pace: int = 1):
        self._substeps, self._step_limit = _SUBSTEPS // pace, STEP_LIMIT * pace
        self.model = mujoco.MjModel.from_xml_string(_MODEL)
        self.data = mujoco.MjData(self.model)
        self._intrinsics = intrinsics_from_fov(45, IMAGE_SIDE, IMAGE_SIDE)
        self._rays = pointmap(np.ones((IMAGE_SIDE, IMAGE_SIDE)), self._intrinsics, np.eye(4))[0].reshape(
            -1, 3
        )

    def begin(self, trial: Trial) -> int:
        seed = _FIRST_TRIAL_SEED * (1 + trial.seed) + trial.index
        self.reset(seed, cameras=trial.task)
        return seed

    def reset(self, seed: int, blocks: int = BLOCKS, cameras: str = "seen cameras") -> None:
        rng = np.random.default_rng(seed)
        mujoco.mj_resetData(self.model, self.data)
        self.colours: list[str] = rng.permutation(list(COLOURS))[:blocks].tolist()
        self.target, self.held, self.steps = 0, -1, 0
        while True:
            places = rng.uniform(_AREA[0], _AREA[1], (BLOCKS, 2)).round(2)
            if (
                np.linalg.norm(places[:, None] - places, axis=-1)[np.triu_indices(BLOCKS, 1)].min()
                > 1.5 * SIDE
            ):
                break
        places[blocks:] += 20  # Out of sight.
        for index, (place, yaw) in enumerate(
            zip(places, rng.uniform(-np.pi / 4, np.pi / 4, BLOCKS), strict=True)
        ):
            self.data.qpos[7 * index : 7 * index + 7] = (
                *place,
                SIDE / 2,
                np.cos(yaw / 2),
                0,
                0,
                np.sin(yaw / 2),
            )
        for index, colour in enumerate(self.colours):
            self.model.geom_rgba[_FIRST_BLOCK + index, :3] = COLOURS[colour]
        self.data.mocap_pos[0] = *rng.uniform(*_AREA), rng.uniform(0.28, 0.36)
        self.cameras = [self._random_camera(side, CAMERA_RANGES[cameras], rng) for side in (1, -1)]
        mujoco.mj_forward(self.model, self.data)

    def step(self, action: Float[np.ndarray, "4"]) -> None:
        start, goal = self.tool, np.clip(action[:3], *_REACH)
        for share in np.minimum(np.arange(1, self._substeps + 1) / (0.6 * self._substeps), 1):
            self.data.mocap_pos[0] = start + share * (goal - start)
            mujoco.mj_step(self.model, self.data)
        if action[3] <= 0.5:
            self.held, self.data.eq_active[:] = -1, False
        elif self.held < 0:
            self._suck()
        mujoco.mj_kinematics(self.model, self.data)
        self.steps += 1

    @property
    def tool(self) -> Float[np.ndarray, "3"]:
        return self.data.mocap_pos[0].copy()

    @property
    def state(self) -> Float[np.ndarray, "4"]:
        return np.array([*self.tool, self.held >= 0], np.float32)

    @property
    def succeeded(self) -> bool:
        return self._is_lifted(self.target)

    @property
    def done(self) -> bool:
        """Lifting any block ends the episode, so there is no second guess."""
        return self.steps >= self._step_limit or any(map(self._is_lifted, range(BLOCKS)))

    def instruction(self, block: int | None = None) -> str:
        return f"pick up the {self.colours[self.target if block is None else block]} block"

    def observe(self) -> Observation:
        return Observation([self._render(pose) for pose in self.cameras], self.state, self.instruction())

    def boxes(self) -> list[tuple[str, Box]]:
        return [(f"{colour} block", self._box(index)) for index, colour in enumerate(self.colours)]

    def expert_plan(self) -> Float[np.ndarray, "steps 4"]:
        """The actions that finish the task from here, from the true poses: hover, grip, lift."""
        x, y, _ = self._box(self.target).centre
        plan = np.array([[x, y, _HOVER, 0], [x, y, SIDE, 1], [x, y, _HOVER, 1]], np.float32)
        return plan[2 if self.held == self.target else int(self.tool[2] < _HOVER + 0.05) :]

    def _box(self, index: int) -> Box:
        body = _FIRST_BLOCK + index
        return Box(self.data.xpos[body].copy(), np.full(3, SIDE), self.data.xmat[body].reshape(3, 3).copy())

    def _is_lifted(self, index: int) -> bool:
        return self.held == index and bool(self.data.xpos[_FIRST_BLOCK + index, 2] > SIDE / 2 + _LIFTED)

    def _suck(self) -> None:
        """Welds a block to the tool, if the tip is on its top face."""
        for index in range(BLOCKS):
            box = self._box(index)
            if box.contains(self.tool - (0, 0, _SUCTION_GAP)):
                # A weld's data is an anchor, then the second body's pose in the first's frame.
                self.model.eq_data[index, :10] = (
                    0,
                    0,
                    0,
                    *(box.centre - self.tool),
                    *self.data.xquat[_FIRST_BLOCK + index],
                )
                self.held, self.data.eq_active[index] = index, True
                return

    def _random_camera(self, side: int, spread: tuple[int, int], rng: np.random.Generator) -> Pose:
        bearing = np.radians(side * 45 + rng.choice([-1, 1]) * rng.uniform(*spread))
        elevation, distance = np.radians(rng.uniform(50, 70)), rng.uniform(0.85, 1.0)
        aim = np.array([*_AREA.mean(axis=0) + rng.uniform(-_AIM, _AIM, 2), SIDE / 2])
        outward = np.array(
            [np.cos(bearing) * np.cos(elevation), np.sin(bearing) * np.cos(elevation), np.sin(elevation)]
        )
        return look_at(aim + distance * outward, aim)

    def _render(self, pose: Pose) -> View:
        # Each ray advances 1 along the optical axis, so its distance is the depth.
        rays, count = self._rays @ pose[:3, :3].T, len(self._rays)
        geoms, depth = np.empty(count, np.int32), np.empty((IMAGE_SIDE, IMAGE_SIDE))
        mujoco.mj_multiRay(
            self.model,
            self.data,
            pose[:3, 3].copy(),
            rays.ravel(),
            None,
            1,
            -1,
            geoms,
            depth.ravel(),
            count,
            10,
        )
        depth.ravel()[geoms < 0] = 0
        image = (255 * self.model.geom_rgba[:, :3]).astype(np.uint8)[geoms].reshape(IMAGE_SIDE, IMAGE_SIDE, 3)
        return View(image, depth.astype(np.float32), self._intrinsics, pose)
