"""Examples that share a row, padding, and answers must not affect one another."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.inputs.batch import Budgets, Target
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.params import flatten
from pmvla_jax.model.vla import PointmapVLA
from pmvla_jax.training.objectives import flow_errors, token_losses
from tests.support import case_observation, close

BUDGETS = Budgets(tokens=248, images=7, actions=3)


@pytest.fixture(scope="module")
def processor(tiny):
    return Processor(dataclasses.replace(tiny.spec, images=ImageFormat((32, 64))))


@pytest.fixture(scope="module")
def examples(processor):
    """Two robots with other cameras, widths and lengths, and a question between them."""
    rng, made = np.random.default_rng(0), []
    for views, dims, steps in ((3, 10, 8), (2, 7, 5)):
        example = processor.normalised_task(
            processor.canvases(case_observation(rng, views).views), "go " * dims, rng.normal(size=11), dims
        )
        example.control.actions[:], example.control.mask[steps:] = rng.normal(size=(8, 10)), False
        made.append(
            dataclasses.replace(
                example, answer=[*rng.integers(513, 768, steps).tolist(), 482], target=Target.ACTION
            )
        )
    question = processor.question(case_observation(rng, 1), "Where?")
    return [
        made[0],
        dataclasses.replace(question, answer=processor.prompter.answer("There."), target=Target.ANSWER),
        made[1],
    ]


@functools.partial(jax.jit, static_argnums=0)
def differentiate(model, params, batch):
    noise = jax.numpy.broadcast_to(jax.random.normal(jax.random.key(0), (2, 8, 10)), (1, 3, 2, 8, 10))
    times = jax.numpy.broadcast_to(np.array([0.1, 0.7]), (1, 3, 2))

    def loss(params):
        features = model.apply({"params": params}, batch)
        summed, each = token_losses(features.final, params["backbone"]["embedding"], batch)
        errors = flow_errors(model, params, batch, features, noise, times)
        return summed + errors.sum(), {"tokens": each[0], "errors": errors[0]}

    gradients, outputs = jax.grad(loss, has_aux=True)(params)
    return flatten(gradients), outputs


@pytest.fixture(scope="module")
def run(processor, tiny, tiny_params):
    model = PointmapVLA(tiny.spec.architecture, ExecutionConfig("float32"))

    def run(examples):
        batch = processor.collator.collate([examples], BUDGETS)
        return *jax.device_get(differentiate(model, tiny_params, batch)), batch

    return run


def test_a_packed_row_equals_its_examples_alone(run, examples):
    gradients, packed, batch = run(examples)
    alone = [run([example]) for example in examples]
    for segment, (_, outputs, own) in enumerate(alone, 1):
        assert (own.targets > 0).sum() == len(examples[segment - 1].answer)
        close(packed["tokens"][batch.segments[0] == segment], outputs["tokens"][own.segments[0] > 0], 1e-3)
    close(packed["errors"][:2], [alone[0][1]["errors"][0], alone[2][1]["errors"][0]], 5e-4)
    for path, gradient in gradients.items():
        summed = sum(own[path] for own, _, _ in alone)
        assert np.linalg.norm(gradient - summed) <= 5e-4 * np.linalg.norm(summed) + 1e-4, path


def test_the_expert_never_reads_answers(run, examples):
    changed = [
        dataclasses.replace(example, answer=[token - 7 for token in example.answer]) for example in examples
    ]
    before, after = run(examples[:1])[1], run(changed[:1])[1]
    assert np.abs(before["tokens"] - after["tokens"]).max() > 0.1
    np.testing.assert_array_equal(before["errors"], after["errors"])
    np.testing.assert_array_equal(run(changed)[1]["errors"], run(examples)[1]["errors"])


def test_masked_entries_add_nothing(run, examples):
    example = examples[2]
    actions = np.where(np.arange(10) < 7, example.control.actions, 99.0)
    changed = dataclasses.replace(example, control=dataclasses.replace(example.control, actions=actions))
    errors = run([example])[1]["errors"]
    np.testing.assert_array_equal(
        errors > 0, np.broadcast_to(run([example])[2].action_mask[0, :, None], errors.shape)
    )
    np.testing.assert_array_equal(run([changed])[1]["errors"], errors)


def test_a_long_row_on_an_accelerators_path_gives_the_same_gradients(
    run, examples, processor, tiny, tiny_params
):
    model = PointmapVLA(tiny.spec.architecture, ExecutionConfig("float32", "products", platform="gpu"))
    batch = processor.collator.collate([examples], dataclasses.replace(BUDGETS, tokens=320))
    gradients = differentiate(model, tiny_params, batch)[0]
    for path, wanted in run(examples)[0].items():
        close(gradients[path], wanted, 1e-4 * np.abs(wanted).max())
