import jax
import numpy as np
import pytest
from scipy import stats

from pmvla_jax.training import optimizer
from pmvla_jax.training.mesh import batch_shape, mesh_shape
from pmvla_jax.training.objectives import flow_times
from pmvla_jax.training.recipe import Rates, load_recipe
from tests.support import DATA, PAIR, TINY, close, copy_of, refusal


@pytest.mark.parametrize(
    ("name", "steps", "warmup", "horizon"), [("libero", 30_000, 1500, 8), ("robocasa", 20_000, 1000, 16)]
)
def test_the_authors_recipes(name, steps, warmup, horizon):
    recipe = load_recipe(name)
    config = recipe.optimizer
    assert (recipe.steps, recipe.batch_size, recipe.model.horizon, recipe.loss.noise_levels) == (
        steps,
        128,
        horizon,
        8,
    )
    assert config.rates == Rates(1e-5, 1e-5, 1e-5, 1e-4)
    assert (config.kind, config.betas, config.epsilon, config.weight_decay, config.clip_norm) == (
        "adamw",
        (0.9, 0.999),
        1e-8,
        1e-5,
        1,
    )
    updates = np.array([0, warmup // 2, warmup, (steps + warmup) // 2, steps])
    close(optimizer.schedule(config, steps, updates), [0, 0.5, 1, 0.505, 0.01], 1e-6)


@pytest.mark.parametrize("beta", [1.0, 2.0])
def test_flow_times_have_the_authors_distribution(beta):
    times = np.asarray(flow_times(jax.random.key(0), (20_000,), 1.5, beta, 0.999))
    assert stats.kstest(0.999 * (1 - times), stats.beta(1.5, beta).cdf).pvalue > 0.01


def test_overrides_take_their_keys_types():
    overrides = {
        "steps": "7",
        "optimizer.rates.expert": "3e-4",
        "data.root": "007",
        "init_from": "None",
        "optimizer.betas": "(0.8, 0.9)",
    }
    recipe = load_recipe("libero", overrides)
    assert (recipe.steps, recipe.optimizer.rates.expert, recipe.data.root, recipe.init_from) == (
        7,
        3e-4,
        "007",
        None,
    )
    assert recipe.optimizer.betas == (0.8, 0.9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "libero", "--config.stpes=3"], "Did you mean 'steps'"),
        (["--config", "libero", "--config.dta.root", "x"], "Did you mean 'data.root'"),
        (["--config", "libero", "--config.optimizer.rates.exprt=1"], "'optimizer.rates.expert'"),
        (["--config", "libero", "--config.steps=many"], "steps: Input should be a valid integer"),
        (["--config", "libero", "--config.batch_size=0"], "batch_size: Input should be greater than 0"),
        (["--config", "libero", "--config.loss.flow_weight=inf"], "finite"),
        (["--config", "libero", "--config.mesh.fsdp=3"], "cannot use 1 devices"),
        (["--config", "libro"], "Did you mean 'libero'"),
        (["--config", "stage1"], "--config.data.root"),
        (["--config", "stage2", f"--config.data.root={TINY}"], "holds no dataset"),
        (["--config", "stage2", f"--config.data.root={PAIR}"], "--config.init_from"),
        (["--config", "stage1", f"--config.data.root={DATA}/lerobot_v21"], "robot file"),
    ],
)
def test_a_bad_setting_gets_one_message(arguments, message, tmp_path, capsys):
    assert message in refusal(capsys, "train", "--workdir", tmp_path, *arguments)


def test_a_run_does_not_start_in_a_checkpoint(tmp_path, capsys):
    assert "would overwrite" in refusal(
        capsys, "train", "--config", "libero", "--workdir", copy_of(TINY, tmp_path)
    )


@pytest.mark.parametrize(
    ("name", "devices", "groups", "accumulation", "mesh", "batch"),
    [
        ("libero", 4, 1, 1, (1, 4, 1), (1, 128)),
        ("libero", 1, 1, 4, (1, 1, 1), (4, 32)),
        ("libero", 6, 1, 1, (1, 6, 1), (1, 132)),
        ("stage1", 8, 1, 4, (1, 8, 1), (4, 16)),
        ("stage1", 64, 8, 1, (8, 8, 1), (1, 64)),
        ("stage1", 256, 32, 1, (32, 2, 4), (1, 64)),
    ],
)
def test_default_layouts(name, devices, groups, accumulation, mesh, batch):
    recipe = load_recipe(name, {"accumulation": accumulation})
    assert mesh_shape(recipe, devices, groups) == mesh
    assert batch_shape(recipe, mesh[0] * mesh[1]) == batch
