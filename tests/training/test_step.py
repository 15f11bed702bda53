import dataclasses

import jax
import numpy as np
import pytest
import torch

from pmvla_jax.checkpoints.initialisation import initial_parameters
from pmvla_jax.data.loader import load_batches
from pmvla_jax.model.params import flatten
from pmvla_jax.training import objectives
from pmvla_jax.training.mesh import RowPlacement, make_mesh
from pmvla_jax.training.recipe import load_recipe
from pmvla_jax.training.startup import open_run
from pmvla_jax.training.train_step import Trainer
from tests.support import close, micro

RATES = {"rgb_tower": 0, "pointmap_tower": 1e-3, "backbone": 2e-3, "expert": 4e-3}


@pytest.fixture(scope="module")
def setting(tabletop):
    optimiser = {
        "rates": RATES,
        "warmup_share": 0.25,
        "weight_decay": 0.1,
        "clip_norm": 2.0,
        "epsilon": 1e-5,
        "ema_decay": 0.2,
    }
    recipe = load_recipe("demo:stage2", micro(tabletop) | {"optimizer": optimiser})
    rows, mesh = open_run(recipe, None).rows, make_mesh(recipe)
    trainer, placement = (
        Trainer(recipe, rows.processor.spec.architecture, mesh, True),
        RowPlacement.at_once(8, mesh),
    )
    first = jax.device_get(initial_parameters(rows.processor.spec, trainer.abstract_parameters, None, (), 0))
    return (
        trainer,
        first,
        [placement.place(batch) for batch in load_batches(rows, range(8), range(3), workers=0)],
    )


def gradient_of(trainer, config):
    def loss(params, batch, step):
        part, key = (
            jax.tree.map(lambda x: x[0], batch),
            jax.random.fold_in(jax.random.key(trainer.recipe.seed), step),
        )
        keys = jax.vmap(lambda row: jax.random.fold_in(key, row))(np.arange(8))
        return objectives.loss(
            trainer.model,
            params,
            part,
            keys,
            objectives.count(part),
            config,
            tokens=bool(config.token_weight),
        )[0]

    return jax.jit(jax.grad(loss))


def test_updates_match_pytorchs_adamw(setting):
    trainer, first, batches = setting
    state, gradient = trainer.create_state(dict(first)), gradient_of(trainer, trainer.recipe.loss)
    weights = {path: torch.tensor(value) for path, value in first.items() if RATES.get(path.split("/")[0])}
    groups = [{"params": [weight], "lr": RATES[path.split("/")[0]]} for path, weight in weights.items()]
    reference = torch.optim.AdamW(groups, eps=1e-5, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(reference, [0, 1, 0.01 + 0.99 * 0.75, None].__getitem__)
    for step, batch in enumerate(batches):
        for path, value in flatten(gradient(state.params, batch, step)).items():
            if path in weights:
                weights[path].grad = torch.tensor(np.array(value))
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 2.0)
        reference.step()
        if step < 2:
            schedule.step()
        averaged = jax.tree.map(np.array, state.ema)
        state, metrics = trainer.step(state, batch)
        assert norm > 2
        np.testing.assert_allclose(metrics["grad_norm"], norm, rtol=1e-4)
    for path, value in flatten(state.params).items():
        close(value, weights[path] if path in weights else first[path], 1e-5 * (path in weights))
    for path, value in flatten(state.ema).items():
        close(value, 0.2 * flatten(averaged)[path] + 0.8 * flatten(state.params)[path], 1e-6)


def test_the_accelerators_unrolled_and_accumulated_step_gives_the_same_update(setting):
    trainer, first, batches = setting
    recipe = dataclasses.replace(trainer.recipe, unroll=True, remat="products")
    unrolled = dataclasses.replace(trainer, recipe=recipe, platform="gpu")
    microbatches = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[2:]), batches[0])
    expected, _ = trainer.step(trainer.create_state(dict(first)), batches[0])
    actual, _ = unrolled.step(unrolled.create_state(dict(first)), microbatches)
    # The first learning rate is zero, so the gradients show only in the optimizer state.
    for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        close(actual_leaf, expected_leaf, 1e-4 * np.abs(expected_leaf).max() + 1e-9)


def test_a_non_finite_step_changes_nothing_but_its_count(setting):
    trainer, first, batches = setting
    state, _ = trainer.step(trainer.create_state(dict(first)), batches[0])
    before = jax.tree.map(np.array, state)
    state, metrics = trainer.step(state, batches[1]._replace(state=batches[1].state * np.nan))
    assert np.isnan(metrics["loss"])
    assert tuple(state.progress) == (2, 1, 1)
    jax.tree.map(np.testing.assert_array_equal, state._replace(progress=None), before._replace(progress=None))
    state, metrics = trainer.step(state, batches[2])
    assert (tuple(state.progress), metrics["rate_share"]) == ((3, 2, 0), 1)


def test_an_insulated_expert_sends_no_gradient_back(setting):
    trainer, first, batches = setting
    config = dataclasses.replace(trainer.recipe.loss, token_weight=0, expert_gradient=0)
    gradients = flatten(gradient_of(trainer, config)(trainer.create_state(dict(first)).params, batches[0], 0))
    assert {path.split("/")[0] for path, value in gradients.items() if value.any()} == {"expert"}
