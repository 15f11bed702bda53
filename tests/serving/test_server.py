import dataclasses
import gc
import threading
import tracemalloc
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import websockets
from scipy.spatial.transform import Rotation

from pmvla_jax import InputError
from pmvla_jax.formats.embodiment import LIBERO, ROBOCASA
from pmvla_jax.formats.packed_arrays import pack
from pmvla_jax.formats.statistics import Summary
from pmvla_jax.geometry.rotations import quaternion_to_r6
from pmvla_jax.inputs.actor import Actor
from pmvla_jax.inputs.commands import libero_controls, to_commands
from pmvla_jax.inputs.normalisation import Scaler
from pmvla_jax.policies import jax_policy as policy_module
from pmvla_jax.serving import server
from pmvla_jax.serving.client import RemotePolicy
from pmvla_jax.serving.requests import flatten_observation
from pmvla_jax.serving.server import Server, Settings
from tests.serving.clients import AuthorsClient, examples_of
from tests.support import TINY, case_observation, close, refusal

SHAPES = Settings(batch_sizes=(2,), instruction_tokens=(64,))


@pytest.fixture(scope="module")
def url(policy):
    with Server(policy, SHAPES).in_background() as address:
        yield address


@pytest.fixture
def observation():
    return case_observation(np.random.default_rng(0))


class Slow(Actor):
    """Gives back the noise, once it is let through."""

    def __init__(self, spec):
        super().__init__(spec)
        self.go, self.busy, self.sizes = threading.Event(), threading.Event(), []
        self.go.set()

    def sample(self, batch, noise):
        self.busy.set()
        self.go.wait(60)
        self.sizes.append(int(batch.segments.any(axis=1).sum()))
        return noise * np.where(batch.state[:, :, :1] > 100, np.nan, 1)


@pytest.mark.parametrize(("name", "robot"), [("libero", LIBERO), ("robocasa", ROBOCASA)])
def test_replies_match_the_authors_server(name, robot, golden):
    low, high = (tuple(golden[f"serve_{name}_{end}"]) for end in ("min", "max"))
    restored = Scaler.of(robot.action, Summary(low, low, high, low, low, high)).restore(
        golden[f"serve_{name}_normalized"]
    )
    close(restored, golden[f"serve_{name}_unnormalized"], 1e-5)
    close(to_commands(restored, robot), golden[f"serve_{name}_actions"], 1e-5)


def test_the_published_encoding():
    expected = "81a16184c40b5f5f6e6461727261795f5fc3c40464617461c404003c0040"
    expected += "c4056474797065a33c6632c4057368617065920102"
    assert pack({"a": np.array([[1, 2]], np.float16)}).hex() == expected


def test_the_authors_client_gets_the_models_actions_without_a_recompile(url, policy, cases):
    client, compiled = AuthorsClient(url), policy_module.get_sampler(policy.model)._cache_size()
    wanted = {
        "action_chunk_size": 8,
        "state_input": "expert",
        "state_rotation": "r6",
        "state_dim": 11,
        "uses_pointmap": True,
    }
    wanted |= {"pointmap_frame": "base", "pointmap_hw": [256, 256], "default_unnorm_key": "franka"}
    assert wanted.items() <= client.handshake.items()
    assert client.handshake["state_norm"]["std"] == list(policy.spec.statistics["franka"].state.std)

    replies = {
        name: client.send(
            {"examples": examples_of(cases[name]), "unnorm_key": None, "use_ddim": True, "noise_seed": 5}
        )
        for name in ("padded", "single", "missing_view")
    }
    assert policy_module.get_sampler(policy.model)._cache_size() == compiled
    case, reply = cases["padded"], replies["padded"]
    inputs = {
        "images": case["images"],
        "pointmaps": case["pointmap"],
        "valid": case["pointmap_valid"],
        "state": case["state"],
    }
    normalised = policy.predict(
        **inputs,
        instructions=case["instruction"],
        noise=np.random.default_rng(5).standard_normal((3, 8, 10), "f4"),
    )
    assert (reply["status"], reply["ok"], reply["type"], reply["request_id"]) == (
        "ok",
        True,
        "inference_result",
        "default",
    )
    close(
        reply["data"]["actions"],
        to_commands(policy.processor.restore_actions(normalised, LIBERO), LIBERO),
        1e-4,
    )
    assert client.send({"type": "ping", "request_id": 7}) == {
        "status": "ok",
        "ok": True,
        "type": "ping",
        "request_id": 7,
    }
    assert client.send({"type": "reset"})["type"] == "unknown"


def test_our_client_acts_like_the_policy(url, policy, observation):
    with RemotePolicy(url) as remote:
        close(remote.act(observation, seed=3), policy.act(observation, seed=3), 1e-4)
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(url.replace("ws", "http") + "/healthz")
        .read()
        == b"OK\n"
    )


def test_openpis_own_client(url, policy, observation):
    openpi = pytest.importorskip("openpi_client.websocket_client_policy", reason="`make install` adds it")
    client = openpi.WebsocketClientPolicy("127.0.0.1", int(url.rsplit(":", 1)[1]))
    turn, views = Rotation.from_rotvec([3.0, 0.1, 0.2]), observation.views
    stock = {
        "observation/image": views[0].image,
        "observation/wrist_image": views[1].image,
        "prompt": observation.instruction,
    }
    stock["observation/state"] = np.r_[0.1, 0.2, 0.3, turn.as_rotvec(), 0.04, -0.04]
    with pytest.raises(RuntimeError, match="--rgb-only"):
        client.infer(stock)

    flat = flatten_observation(observation, client.get_server_metadata()["cameras"])
    reply = client.infer(
        {key: value for key, value in flat.items() if not key.endswith("/image")} | stock | {"seed": 1}
    )
    state = np.r_[0.1, 0.2, 0.3, quaternion_to_r6(turn.as_quat()), 0.04, -0.04]
    close(
        reply["actions"],
        libero_controls(policy.act(dataclasses.replace(observation, state=state), seed=1), LIBERO),
        1e-4,
    )
    assert reply["server_timing"]["infer_ms"] > 0


BAD = [
    (lambda example: b"\xc1", "msgpack"),
    (lambda example: "text", "binary"),
    (lambda example: b"\x91" * 5000 + b"\x01", "msgpack"),
    (lambda example: {"examples": []}, "1 to 32"),
    (lambda example: {"examples": [7]}, "Example 0"),
    (lambda example: {"examples": [example], "unnorm_key": "other"}, "franka"),
    (lambda example: {"examples": [example], "noise_seed": -1}, "seed"),
    (lambda example: {"examples": [example | {"lang": 3}]}, "has to be text"),
    (lambda example: {"examples": [example | {"lang": "word " * 100}]}, "--instruction-tokens"),
    (lambda example: {"examples": [example | {"state": np.full(11, np.inf)}]}, "NaN or infinity"),
    (lambda example: {"examples": [example | {"state": np.zeros(8)}]}, r"shape \(8,\)"),
    (lambda example: {"examples": [example | {"image": example["image"][:1]}]}, "2 cameras"),
    (
        lambda example: {"examples": [example | {"pointmap": example["pointmap"] * np.nan}]},
        "valid point is NaN",
    ),
    (lambda example: {"examples": [{key: example[key] for key in ("image", "lang", "state")}]}, "--rgb-only"),
    (
        lambda example: {
            "examples": [
                example | {"state": {b"__ndarray__": 1, b"data": b"12345678", b"dtype": "O", b"shape": [1]}}
            ]
        },
        "not allowed",
    ),
    (lambda example: {"prompt": "go"}, "observation/primary_image/image"),
]


def test_bad_requests_get_useful_errors_and_the_connection_goes_on(url, cases):
    client, (example,) = AuthorsClient(url), examples_of(cases["single"])
    for build, message in BAD:
        with pytest.raises(RuntimeError, match=message) as caught:
            client.send(build(example))
        assert "Traceback" not in str(caught.value)
        assert ".py" not in str(caught.value)
    reply = client.send({"type": "infer", "payload": 3, "request_id": "x"})
    assert (reply["ok"], reply["request_id"], "examples" in reply["error"]["message"]) == (False, "x", True)
    assert client.send({"examples": example})["data"]["actions"].shape == (1, 8, 7)


def test_it_batches_answers_pings_while_busy_and_keeps_nan_to_its_sender(tiny, observation):
    actor = Slow(tiny.spec)
    with Server(actor, Settings()).in_background() as url, ThreadPoolExecutor(6) as pool:
        actor.go.clear(), actor.busy.clear(), actor.sizes.clear()
        first = pool.submit(RemotePolicy(url).act, observation, 0)
        actor.busy.wait(60)
        broken = pool.submit(
            RemotePolicy(url).act, dataclasses.replace(observation, state=np.full(11, 1e6)), 9
        )
        others = [pool.submit(RemotePolicy(url).act, observation, seed) for seed in (1, 2, 3)]
        leaver = AuthorsClient(url)
        leaver.socket.send(pack(flatten_observation(observation, leaver.handshake["cameras"])))
        leaver.socket.close_socket()
        pinger = AuthorsClient(url)
        for _ in range(300):
            assert pinger.send({"type": "ping"})["ok"]
        assert not first.done()
        actor.go.set()
        for seed, future in enumerate([first, *others]):
            np.testing.assert_array_equal(
                future.result(), actor.processor.restore_actions(actor.noise(seed), LIBERO)
            )
        assert "NaN" in str(broken.exception())
    assert max(actor.sizes) > 1


def test_a_dropped_connection_frees_its_request_without_the_garbage_collector(tiny):
    request = pack({"type": "ping", "padding": bytes(1 << 22)})
    gc.disable(), tracemalloc.start()
    try:
        with Server(Slow(tiny.spec), SHAPES).in_background() as url:
            before = tracemalloc.get_traced_memory()[0]
            for _ in range(10):
                client = AuthorsClient(url)
                client.send(request)
                client.socket.close_socket()
        assert tracemalloc.get_traced_memory()[0] - before < len(request)
    finally:
        gc.enable(), tracemalloc.stop()


def test_keys_origins_and_sizes(tiny, observation, capsys, monkeypatch):
    monkeypatch.delenv("PMVLA_API_KEY", raising=False)
    assert "PMVLA_API_KEY" in refusal(capsys, "serve", TINY, "--host", "0.0.0.0")
    with Server(Slow(tiny.spec), Settings(key="sesame")).in_background() as url:
        for key in (None, "wrong"):
            with pytest.raises(InputError, match="401"):
                RemotePolicy(url, key)
        assert RemotePolicy(url, "sesame").act(observation).shape == (8, 10)

    monkeypatch.setattr(server, "MOST_BYTES", 100_000)
    with Server(Slow(tiny.spec), Settings(rgb_only=True)).in_background() as url:
        with pytest.raises(websockets.InvalidStatus, match="403"):
            AuthorsClient(url, origin="https://page.example")
        with pytest.raises(websockets.ConnectionClosed, match=r"too big.*100000"):
            AuthorsClient(url).send(bytes(100_001))
        views = [dataclasses.replace(view, depth=None) for view in observation.views]
        assert RemotePolicy(url).act(dataclasses.replace(observation, views=views)).shape == (8, 10)


def test_a_new_chunk_repeats_what_is_committed_and_leaves_the_plan_gradually(url, observation):
    with RemotePolicy(url) as remote:
        plan, alone = remote.act(observation, 1)[2:], remote.act(observation, 0)
        joined = remote.act(dataclasses.replace(observation, plan=plan, committed=2), 0)
        close(joined[:2], plan[:2], 1e-5)
        pull = np.linalg.norm(joined[:6] - plan, axis=1) / np.linalg.norm(alone[:6] - plan, axis=1)
        assert (np.diff(pull[1:]) > 0).all()
        assert pull[2] < 0.5 < pull[5]
        for wrong, cause in (
            ({"plan": plan[:, :7]}, "plan has shape"),
            ({"plan": plan, "committed": 7}, "committed"),
        ):
            with pytest.raises(InputError, match=cause):
                remote.act(dataclasses.replace(observation, **wrong))


def test_a_client_can_tell_that_the_model_is_for_another_robot(url):
    with RemotePolicy(url) as remote:
        remote.require_robot(LIBERO)
        with pytest.raises(InputError, match="this robot's are"):
            remote.require_robot(dataclasses.replace(LIBERO, action=ROBOCASA.action[:3]))
