"""The WebSocket server. It opens its port only after warm-up."""

import asyncio
import contextlib
import dataclasses
import hmac
import http
import ipaddress
import logging
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import websockets
from websockets.asyncio.server import ServerConnection, serve

from pmvla_jax.errors import InputError
from pmvla_jax.formats.packed_arrays import pack, unpack
from pmvla_jax.inputs.actor import Actor
from pmvla_jax.serving.batching import BATCH_SIZES, INSTRUCTION_TOKENS, Batcher
from pmvla_jax.serving.requests import Translator, envelope, is_authors

MOST_BYTES = 64 << 20
MOST_CLIENTS = 128
_MESSAGE_CHARACTERS = 500

log = logging.getLogger(__name__)
# It would print a traceback for every port scan and dropped connection.
_library_log = logging.getLogger(f"{__name__}.websockets")
_library_log.setLevel(logging.CRITICAL)


@dataclasses.dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 0
    key: str | None = dataclasses.field(default=None, repr=False)
    embodiment: str | None = None
    rgb_only: bool = False
    seed: int = 0
    batch_sizes: Sequence[int] = BATCH_SIZES
    instruction_tokens: Sequence[int] = INSTRUCTION_TOKENS

    def __post_init__(self) -> None:
        if not self.key and not _is_loopback(self.host):
            raise InputError(f"Others can reach {self.host or 'every address'}. Set PMVLA_API_KEY first.")


class Server:
    def __init__(self, actor: Actor, settings: Settings, about: Mapping[str, Any] | None = None):
        """`about` joins the handshake."""
        self._settings, self._clients = settings, 0
        self._translator = Translator(
            actor, settings.embodiment, rgb_only=settings.rgb_only, seed=settings.seed
        )
        robot = actor.spec.embodiment(settings.embodiment)
        self._batcher = Batcher(actor, robot, settings.batch_sizes, settings.instruction_tokens)
        self._handshake = pack(self._translator.handshake() | dict(about or {}))

    def serve_forever(self) -> None:
        def ready(port: int, stop: Callable[[], object]) -> None:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)
            log.info(
                "listening on %s:%d", self._settings.host, port
            )  # The authors' drivers wait for these words.

        asyncio.run(self._serve(ready))

    @contextlib.contextmanager
    def in_background(self) -> Iterator[str]:
        """Gives its address."""
        started: Future[tuple[int, Callable[[], object]]] = Future()

        def run() -> None:
            try:
                asyncio.run(self._serve(lambda *pair: started.set_result(pair)))
            except BaseException as error:
                started.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        port, stop = started.result()
        try:
            yield f"ws://{self._settings.host}:{port}"
        finally:
            stop()
            thread.join()

    async def _serve(self, ready: Callable[[int, Callable[[], object]], None]) -> None:
        loop, settings, stopped = asyncio.get_running_loop(), self._settings, asyncio.Event()
        # Bound first, so that a taken port fails at once and not after minutes of compiling.
        server = await serve(
            self._converse,
            settings.host,
            settings.port,
            start_serving=False,
            process_request=self._admit,
            compression=None,
            max_size=MOST_BYTES,
            max_queue=2,
            ping_interval=None,  # A simulator may hold its client's interpreter for longer than any timeout.
            close_timeout=1,
            logger=_library_log,
        )
        self._batcher.warm_up()
        model = asyncio.create_task(self._batcher.run())
        async with server:
            await server.start_serving()
            ready(
                next(iter(server.sockets)).getsockname()[1],
                lambda: loop.call_soon_threadsafe(stopped.set),
            )
            await stopped.wait()
        model.cancel()

    def _admit(self, connection: ServerConnection, request: websockets.Request) -> websockets.Response | None:
        if request.path == "/healthz":
            return connection.respond(http.HTTPStatus.OK, "OK\n")
        offered = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._settings.key and not hmac.compare_digest(offered, f"Api-Key {self._settings.key}".encode()):
            return connection.respond(http.HTTPStatus.UNAUTHORIZED, "The key is missing or wrong.\n")
        if not self._settings.key and "Origin" in request.headers:
            return connection.respond(
                http.HTTPStatus.FORBIDDEN, "A web page needs a key, even on this machine.\n"
            )
        if self._clients >= MOST_CLIENTS:
            return connection.respond(
                http.HTTPStatus.SERVICE_UNAVAILABLE, f"{MOST_CLIENTS} clients are connected.\n"
            )
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        self._clients += 1
        try:
            await connection.send(self._handshake)
            async for data in connection:
                await connection.send(await self._answer(data))
        except websockets.ConnectionClosed:
            pass
        finally:
            self._clients -= 1
            # A dropped connection's error holds its last request in a cycle, which Python is slow to collect.
            if error := connection.protocol.parser_exc:
                traceback.clear_frames(error.__traceback__)

    async def _answer(self, data: str | bytes) -> str | bytes:
        """Errors go as text, which both kinds of client raise, or in the request's envelope if any."""
        start, message = time.perf_counter(), {}
        try:
            decoded = await asyncio.to_thread(unpack, data) if isinstance(data, bytes) else None
            if not isinstance(decoded, dict):
                raise InputError("A request has to be one binary msgpack map.")
            message = decoded
            if (kind := str(message.get("type", "infer"))) == "ping":
                return pack(envelope(message, "ping"))
            if kind not in ("infer", "predict_action"):
                return pack(
                    envelope(message, "unknown", False, error={"message": f"Unknown type {kind[:80]!r}."})
                )
            request = await asyncio.to_thread(self._translator.request, message)
            reply = request.reply(await self._batcher.actions(request.examples, request.noise))
            timing = {"infer_ms": 1000 * (time.perf_counter() - start)}
            return pack(
                reply if is_authors(message) else reply | {"policy_timing": timing, "server_timing": timing}
            )
        except InputError as error:
            text = str(error)[:_MESSAGE_CHARACTERS]
        except Exception:
            log.exception("A request failed")
            text = "The server failed on this request; its log says why."
        if "type" in message or "payload" in message:
            return pack(envelope(message, "inference_result", False, error={"message": text}))
        return text


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
