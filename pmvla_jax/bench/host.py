"""Benchmarks of the host alone: a request's preprocessing, and the loader."""

import dataclasses
import itertools
import tempfile

import numpy as np
from etils import epath

from pmvla_jax.bench.measurement import Measurement, Results, TimingFunction, measure
from pmvla_jax.bench.workload import Settings, make_model_spec, make_observation
from pmvla_jax.formats.packed_arrays import pack, unpack
from pmvla_jax.inputs.actor import Actor, Chunks
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.inputs.images import resize
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.serving.requests import Translator, flatten_observation

_BATCH_SIZE = 8
_BATCHES_PER_CALL = 8


class _PolicyWithoutNetwork(Actor):
    def sample(self, batch: Batch, noise: Chunks) -> Chunks:
        return noise


def prepare_request(settings: Settings) -> TimingFunction:
    """Times a request from its bytes to the reply's, without the network. The floor is resizing one view."""
    policy = _PolicyWithoutNetwork(make_model_spec(settings))
    translator = Translator(policy, None, rgb_only=False, seed=0)
    observation = make_observation(policy.processor, settings)
    views = observation.ordered_views
    image_format = policy.spec.images
    assert image_format.via
    sizes = (image_format.via, image_format.canvas)
    resized_images = [resize(view.image, image_format.via) for view in views]
    pointmap_example = {
        "image": resized_images,
        "pointmap": [view.pointmap()[0].astype(np.float16) for view in views],
        "pointmap_valid": [view.pointmap()[1] for view in views],
        "lang": observation.instruction,
        "state": observation.state,
    }

    def time_request(message: dict, image: np.ndarray, protocol: str) -> Measurement:
        data = pack(message)

        def answer_request() -> bytes:
            request = translator.request(unpack(data))
            return pack(request.reply(policy.run(request.examples, request.noise)))

        measurement = measure(answer_request, f"preprocessing and protocol, {protocol}")
        floor_seconds = measure(lambda: resize(image, *sizes), "").seconds
        return dataclasses.replace(measurement, floor_seconds=floor_seconds, first_seconds=None)

    def run_timing() -> Results:
        rgbd_message = flatten_observation(observation, translator.handshake()["cameras"])
        pointmap_message = {"examples": [pointmap_example]}
        return {
            "request": time_request(rgbd_message, views[0].image, "raw RGB-D"),
            "request_with_points": time_request(pointmap_message, resized_images[0], "the authors' protocol"),
        }

    return run_timing


def prepare_loader(settings: Settings) -> TimingFunction:
    """Times one worker that reads shards. The floor is decoding and resizing the images."""
    # Only the benchmarks that read shards need Grain and ArrayRecord.
    from pmvla_jax.bench.synthetic_files import write_dataset
    from pmvla_jax.data.config import DataConfig
    from pmvla_jax.data.loader import load_batches
    from pmvla_jax.data.mixture import open_mixture
    from pmvla_jax.data.rows import Rows, measure_budgets
    from pmvla_jax.data.shard_records import StoredView, decode_frame, encode_frame

    processor = Processor(make_model_spec(settings))
    directory = tempfile.mkdtemp(dir=settings.scratch_directory)
    write_dataset(settings, epath.Path(directory))
    config = DataConfig(directory)
    mixture = open_mixture(config, 8)
    rows = Rows(mixture, processor, measure_budgets(mixture, processor, config), packed=False, seed=0)
    record = encode_frame([StoredView(view) for view in make_observation(processor, settings).ordered_views])
    image_format = processor.spec.images
    sizes = (image_format.via or image_format.canvas, image_format.canvas)

    def run_timing() -> Results:
        batches = iter(load_batches(rows, range(_BATCH_SIZE), range(1 << 20), workers=0))
        seconds = measure(lambda: list(itertools.islice(batches, _BATCHES_PER_CALL)), "").seconds
        batches.close()
        floor = measure(lambda: [resize(view.image, *sizes) for view in decode_frame(record)], "")
        seconds /= _BATCHES_PER_CALL * _BATCH_SIZE
        description = "a sample from shards, on one core"
        return {"loader": Measurement(seconds, description, samples=1, floor_seconds=floor.seconds)}

    return run_timing
