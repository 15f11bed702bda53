"""A client of `pmvla serve`, with the same `act` as a loaded policy."""

import os
from typing import Any, Self

import numpy as np
import websockets
from jaxtyping import Float
from websockets.sync.client import connect

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.packed_arrays import pack, unpack
from pmvla_jax.inputs.observation import Observation
from pmvla_jax.serving.requests import flatten_observation, layout

KEY_VARIABLE = "PMVLA_API_KEY"


class RemotePolicy:
    def __init__(self, url: str, key: str | None = None, timeout: float = 600):
        self._url, self._timeout, key = url, timeout, key or os.environ.get(KEY_VARIABLE)
        headers = {"Authorization": f"Api-Key {key}"} if key else {}
        with blaming(url, OSError, websockets.WebSocketException):
            opening = connect(
                url, additional_headers=headers, compression=None, proxy=None, ping_interval=None
            )
            self._socket = opening.__enter__()
        self.handshake: dict[str, Any] = self._receive()

    def act(self, observation: Observation, seed: int = 0) -> Float[np.ndarray, "horizon dims"]:
        cameras = self.handshake["cameras"]
        if len(observation.views) != len(cameras):
            raise InputError(f"The cameras are {', '.join(cameras)}; got {len(observation.views)} views.")
        with blaming(self._url, OSError, websockets.WebSocketException):
            self._socket.send(pack(flatten_observation(observation, cameras) | {"seed": seed}))
        return self._receive()["actions"].copy()

    def require_robot(self, robot: Embodiment) -> None:
        """Refuses a model that was trained on other cameras, or other groups of state or actions."""
        for key, own in layout(robot).items():
            if self.handshake.get(key) != own:
                raise InputError(
                    f"The model's {key} are {self.handshake.get(key)}, but this robot's are {own}."
                )

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> dict[str, Any]:
        try:
            reply = self._socket.recv(self._timeout)
        except (OSError, websockets.WebSocketException) as error:
            self.close()  # A late reply must not be taken for the next request's.
            raise InputError(f"{self._url}: {error or 'no reply in time'}") from error
        if isinstance(reply, str):
            raise InputError(reply)
        return unpack(reply)
