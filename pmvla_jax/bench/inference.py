"""Benchmarks of prediction and decoding."""

import dataclasses
import time
from typing import Any

import jax

from pmvla_jax.bench.devices import create_random_params
from pmvla_jax.bench.measurement import Measurement, Results, TimingFunction, measure, time_call
from pmvla_jax.bench.profiling import profile_call
from pmvla_jax.bench.workload import Settings, make_model_spec, make_observation
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.policies.jax_policy import Policy, get_abstract_policy_params, get_generator, get_sampler
from pmvla_jax.policies.packed_inputs import PackedInputs
from pmvla_jax.serving import server
from pmvla_jax.serving.client import RemotePolicy
from pmvla_jax.training import objectives
from pmvla_jax.training.flops import forward_flops

_DECODED_TOKENS = 32


def prepare_predict(settings: Settings) -> TimingFunction:
    """Times `Policy.act` from raw RGB-D, its network alone, and the same request over loopback."""
    start = time.perf_counter()
    policy = _create_policy(settings)
    observation = make_observation(policy.processor, settings)
    policy.act(observation)
    start_seconds = time.perf_counter() - start
    batch = policy.collate([policy.processor.task(observation, policy.spec.embodiment())])
    noise = policy.noise(0)[None]
    lowered = get_sampler(policy.model).lower(policy.params, PackedInputs.from_tree((batch, noise)))
    hlo_text = lowered.compile().as_text() or ""
    # The expert's blocks are read at each Euler step, and the embedding is hardly read.
    read_bytes = _count_bytes(policy.params) - policy.params["backbone"]["embedding"].nbytes
    read_bytes += (policy.expert.euler_steps - 1) * _count_bytes(policy.params["expert"]["groups"])
    work: dict[str, Any] = {"flops": count_prediction_flops(policy.spec, batch), "read_bytes": read_bytes}

    def run_timing() -> Results:
        act = measure(lambda: policy.act(observation), "raw RGB-D to actions")
        network = measure(lambda: policy.sample(batch, noise), "the network alone, with its transfers")
        prompt_tokens = policy.processor.collator.length(
            policy.processor.prompter.task("", settings.views, True)
        )
        shapes = server.Settings(
            batch_sizes=(1,), instruction_tokens=(batch.tokens.shape[1] - prompt_tokens,)
        )
        with server.Server(policy, shapes).in_background() as url, RemotePolicy(url) as client:
            served = measure(lambda: client.act(observation), "a prediction over loopback")
        profile = profile_call(lambda: policy.sample(batch, noise), hlo_text, settings.profile_path)
        return {
            "predict": dataclasses.replace(act, first_seconds=start_seconds, **work),
            "network": dataclasses.replace(network, first_seconds=None, profile=profile, **work),
            "serve": dataclasses.replace(served, first_seconds=None, floor_seconds=act.seconds),
            "start": Measurement(start_seconds, "from random weights to the first action, with no cache"),
        }

    return run_timing


def prepare_decode(settings: Settings) -> TimingFunction:
    """Times one token of an answer."""
    policy = _create_policy(settings)
    observation = make_observation(policy.processor, settings)
    batch = policy.collate([policy.processor.question(observation, observation.instruction)])
    key = jax.random.key(0)

    def generate(stop_token: int) -> jax.Array:
        generator = get_generator(policy.model)
        tokens = generator(policy.params, batch, key, 0.0, limit=_DECODED_TOKENS + 1, stop=stop_token)
        return tokens.block_until_ready()

    first_seconds = time_call(lambda: generate(-1))  # No token is -1.

    def run_timing() -> Results:
        first_token = int(generate(-1)[0, 0])
        prefill_seconds = measure(lambda: generate(first_token), "").seconds
        seconds = (measure(lambda: generate(-1), "").seconds - prefill_seconds) / _DECODED_TOKENS
        read_bytes = _count_bytes(policy.params["backbone"])
        description = "a token of an answer"
        return {
            "decode": Measurement(seconds, description, first_seconds=first_seconds, read_bytes=read_bytes)
        }

    return run_timing


def count_prediction_flops(spec: ModelSpec, batch: Batch) -> float:
    """Returns the model FLOPs of a prediction for `batch`."""
    assert spec.architecture.expert
    counts = objectives.count(batch).numbers()
    num_steps = spec.architecture.expert.euler_steps
    return sum(forward_flops(spec.architecture, spec.images.canvas, counts, num_steps).values())


def _create_policy(settings: Settings) -> Policy:
    spec = make_model_spec(settings)
    flat_params = create_random_params(get_abstract_policy_params(spec.architecture, settings.dtype))
    # `ExecutionConfig` is hashable, so it takes tuples.
    execution = {
        key: tuple(value.items() if isinstance(value, dict) else value)
        if isinstance(value, dict | list)
        else value
        for key, value in settings.overrides.items()
    }
    return Policy(spec, flat_params, settings.dtype, **execution)


def _count_bytes(tree: object) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
