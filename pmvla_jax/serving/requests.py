"""The two dialects on one port: the authors' batched `examples`, and openpi's flat observation."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from pmvla_jax.errors import InputError, blaming, unknown
from pmvla_jax.formats.embodiment import LIBERO, Embodiment
from pmvla_jax.geometry.rotations import matrix_to_r6
from pmvla_jax.inputs.actor import Actor, Chunks
from pmvla_jax.inputs.batch import Example
from pmvla_jax.inputs.commands import libero_controls, to_commands
from pmvla_jax.inputs.observation import Observation, View, finite_array

MOST_EXAMPLES = 32
VIEW_KEYS = tuple(field.name for field in dataclasses.fields(View))
_STOCK_IMAGES = ("observation/image", "observation/wrist_image")  # openpi's LIBERO example.


@dataclasses.dataclass(frozen=True)
class Request:
    examples: list[Example]
    noise: Chunks
    reply: Callable[[Chunks], dict[str, Any]]  # From normalised actions.


def is_authors(message: Mapping[str, Any]) -> bool:
    return any(key in message for key in ("examples", "type", "payload"))


def envelope(message: Mapping[str, Any], kind: str, ok: bool = True, **content: Any) -> dict[str, Any]:
    status = {"status": "ok" if ok else "error", "ok": ok, "type": kind}
    return status | {"request_id": message.get("request_id", "default"), **content}


def layout(robot: Embodiment) -> dict[str, list[str]]:
    """The part of the handshake that tells one robot from another."""
    return {
        "action_keys": [f"action.{group.name}" for group in robot.action],
        "state_keys": [f"state.{group.name}" for group in robot.state],
        "cameras": [camera.name for camera in robot.cameras],
        "groups": [
            f"{group.name} ({group.size}) {group.meaning}".strip() for group in (*robot.state, *robot.action)
        ],
    }


def flatten_observation(observation: Observation, cameras: list[str]) -> dict[str, Any]:
    """The flat request for an observation."""
    views = (
        observation.views
        if isinstance(observation.views, Mapping)
        else dict(zip(cameras, observation.views, strict=True))
    )
    fields: dict[str, Any] = {
        f"observation/{camera}/{key}": np.asarray(value)
        for camera, view in views.items()
        for key in VIEW_KEYS
        if (value := getattr(view, key)) is not None
    }
    if observation.plan is not None:
        fields |= {"plan": np.asarray(observation.plan), "committed": observation.committed}
    return fields | {"observation/state": np.asarray(observation.state), "prompt": observation.instruction}


class Translator:
    """Turns messages into work for the model. Noise without a seed comes from one stream."""

    def __init__(self, actor: Actor, embodiment: str | None, *, rgb_only: bool, seed: int):
        self._actor, self._processor = actor, actor.processor
        self._rgb_only = rgb_only or actor.spec.images.geometry in ("none", "rgb")
        self._robot, self._rng = actor.spec.embodiment(embodiment), np.random.default_rng(seed)

    def handshake(self) -> dict[str, Any]:
        spec, robot, state = (
            self._actor.spec,
            self._robot,
            self._actor.spec.statistics[self._robot.name].state,
        )
        return {
            "env": "starvla_policy_server",
            "action_chunk_size": self._actor.expert.horizon,
            "state_input": "expert",
            "state_rotation": "r6",
            "state_dim": robot.state_dim,
            "state_norm": {"mean": state.mean, "std": state.std},
            "uses_pointmap": spec.images.geometry not in ("none", "rgb"),
            "pointmap_frame": spec.images.geometry,
            "pointmap_hw": spec.images.canvas,
            "available_unnorm_keys": [robot.name],
            "default_unnorm_key": robot.name,
            **layout(robot),
        }

    def request(self, message: Mapping[str, Any]) -> Request:
        return self._batched(message) if is_authors(message) else self._flat(message)

    def _batched(self, message: Mapping[str, Any]) -> Request:
        payload = message.get("payload", message)
        entries = payload.get("examples") if isinstance(payload, Mapping) else None
        entries = [entries] if isinstance(entries, Mapping) else entries
        if not isinstance(entries, list) or not 0 < len(entries) <= MOST_EXAMPLES:
            raise InputError(f"The payload has to be a map whose `examples` lists 1 to {MOST_EXAMPLES} maps.")
        if (key := payload.get("unnorm_key")) is not None and key != self._robot.name:
            raise unknown("unnorm_key", str(key)[:80], [self._robot.name])
        examples = []
        for index, entry in enumerate(entries):
            with blaming(f"Example {index}", KeyError, TypeError, ValueError):
                examples.append(self._example(entry))

        def reply(actions: Chunks) -> dict[str, Any]:
            commands = to_commands(self._processor.restore_actions(actions, self._robot), self._robot)
            return envelope(message, "inference_result", data={"actions": commands})

        return Request(examples, self._noise(payload.get("noise_seed"), len(examples)), reply)

    def _example(self, entry: Mapping[str, Any]) -> Example:
        """The client has normalised the state. In place of pointmaps it may send depth and cameras."""
        names = {"pointmap": "points", "pointmap_valid": "valid"} | {key: key for key in VIEW_KEYS[:4]}
        columns = {field: entry[key] for key, field in names.items() if key == "image" or key in entry}
        if any(len(column) != len(self._robot.cameras) for column in columns.values()):
            raise InputError(
                f"images and their geometry need one entry for each of {len(self._robot.cameras)} cameras."
            )
        columns["image"] = [_as_bytes(image) for image in columns["image"]]
        views = [
            View(**dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)
        ]
        self._require_geometry(views)
        canvases, state = (
            self._processor.canvases(views, self._robot.depth_range),
            self._actor.used_state(np.ravel(entry["state"])),
        )
        return self._processor.normalised_task(canvases, entry["lang"], state, self._robot.action_dim)

    def _flat(self, message: Mapping[str, Any]) -> Request:
        robot, cameras = self._robot, [camera.name for camera in self._robot.cameras]
        stock = _STOCK_IMAGES[0] in message and robot.action == LIBERO.action
        with blaming("The observation", KeyError, TypeError, ValueError):
            fields = [
                {
                    key: message[name]
                    for key in VIEW_KEYS[1:]
                    if (name := f"observation/{camera}/{key}") in message
                }
                for camera in cameras
            ]
            keys = _STOCK_IMAGES if stock else [f"observation/{camera}/image" for camera in cameras]
            views = [View(message[key], **geometry) for key, geometry in zip(keys, fields, strict=True)]
            self._require_geometry(views)
            state = _from_stock_state(message["observation/state"]) if stock else message["observation/state"]
            plan = message.get("plan"), message.get("committed", 0)
            example = self._processor.task(Observation(views, state, message["prompt"], *plan), robot)
        finish = functools.partial(libero_controls, robot=robot) if stock else np.asarray
        return Request(
            [example],
            self._noise(message.get("seed"), 1),
            lambda actions: {"actions": finish(self._processor.restore_actions(actions[0], robot))},
        )

    def _require_geometry(self, views: list[View]) -> None:
        if not self._rgb_only and not any(view.has_geometry for view in views):
            raise InputError(
                "it has no pointmaps, and no depth with cameras. This model acts far worse without them; "
                "to allow that, start the server with --rgb-only."
            )

    def _noise(self, seed: Any, rows: int) -> Chunks:
        """The first row of a seed's noise is what `act` draws for that seed."""
        if seed is not None and (not isinstance(seed, int) or seed < 0):
            raise InputError("A seed has to be a whole number, 0 or more.")
        rng, expert = self._rng if seed is None else np.random.default_rng(seed), self._actor.expert
        return rng.standard_normal((rows, expert.horizon, expert.action_dim), np.float32)


def _as_bytes(image: Any) -> Any:
    """The authors' server takes floating-point pictures as 0 to 1."""
    if not isinstance(image, np.ndarray) or image.dtype.kind != "f":
        return image
    if not ((image >= 0) & (image <= 1)).all():
        raise InputError("a floating-point image has to lie from 0 to 1.")
    return np.rint(255 * image.astype(np.float32)).astype(np.uint8)


def _from_stock_state(state: Any) -> np.ndarray:
    position, turn, gripper = np.split(finite_array("state", state, (8,)).astype(np.float64), [3, 6])
    return np.concatenate([position, matrix_to_r6(Rotation.from_rotvec(turn).as_matrix()), gripper])
