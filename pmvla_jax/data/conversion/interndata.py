"""InternData-M1's 3D boxes to scenes. Its episodes convert like any other LeRobot dataset."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pmvla_jax.data.conversion.lerobot import Entry, LeRobotConverter, stored_views
from pmvla_jax.data.shard_writing import Encoded, Skipped, encode_clip
from pmvla_jax.errors import blaming
from pmvla_jax.formats.plain_pickles import unpickle
from pmvla_jax.geometry.boxes import Box
from pmvla_jax.geometry.rotations import r6_to_matrix
from pmvla_jax.questions.scene import annotate

BASE_IN_WORLD = (-0.45768, -0.00135, 1.011)  # As the dataset's maintainers give it.
_FINGERTIPS = 0.15  # Metres from the flange, along its z.
_TASK = re.compile(r"Move the (.+?) to the (?:top|left|right|front|back|near) of the (.+?)\.?")


@dataclasses.dataclass(frozen=True)
class InternDataScenes(LeRobotConverter):
    every: int = 15  # Steps between scenes.
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By asset id.

    @property
    def embodiment(self) -> None:
        return None

    def identity(self) -> dict[str, Any]:
        return super().identity() | {
            "format": "interndata-m1-scenes",
            "every": self.every,
            "names": self.names,
        }

    def clips(self, entry: Entry) -> Iterator[Encoded | Skipped]:
        store, clip = self.stores[entry[0]], entry[1]
        episode, where = store.episode(clip), f"{store.name} {store.clip_name(clip)}"
        tips = episode.state[:, :3] + _FINGERTIPS * r6_to_matrix(episode.state[:, 3:9])[:, :, 2]

        def annotation(name: str, step: int) -> Any:
            return unpickle(store.files.blobs(clip, f"annotation.{name}")[step * store.robot.stride])

        for step in range(0, len(tips), self.every):
            (instruction,) = episode.instructions[episode.tasks[step]]
            with blaming(f"{where}, step {step}", KeyError, TypeError, ValueError):
                # Labels are asset ids. The instruction names two of them.
                task = _TASK.fullmatch(instruction)
                roles = [annotation(f"{role}_obj_uid", step) for role in ("pick", "place")]
                names = {**dict(zip(roles, task.groups() if task else (), strict=False)), **self.names}
                labels = annotation("bbox3d_id2labels", step)
                boxes = {
                    labels[str(box["class"])]["class"]: Box.from_corners(
                        box["corners"].reshape(8, 3) - BASE_IN_WORLD
                    )
                    for box in annotation("bbox3d", step)
                }
                seen = {
                    label["class"]
                    for camera in store.robot.cameras
                    for label in annotation(f"{camera}.bbox2d_tight_id2labels", step).values()
                }
            assets, views = [asset for asset in boxes if asset in names], stored_views(store, clip, step)
            scene = annotate(
                [stored.view for stored in views],
                [(names[asset], boxes[asset]) for asset in assets],
                np.random.default_rng([*entry, step]),
                complete=len(assets) == len(boxes),
                gripper=tips[step],
                path=tips[step::4],
                instruction=instruction,
            )
            # The simulator knows what its cameras see, also where there is no depth.
            things = (
                dataclasses.replace(t, visible=a in seen) for t, a in zip(scene.things, assets, strict=True)
            )
            scene = dataclasses.replace(scene, things=tuple(things))
            yield (
                encode_clip(f"{where} step {step}", scene, [views])
                if scene.is_askable
                else Skipped("nothing to ask")
            )
