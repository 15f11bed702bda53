import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

from pmvla_jax import InputError, load_policy
from pmvla_jax.checkpoints import run_folder
from pmvla_jax.model.params import abstract_parameters, flatten
from pmvla_jax.policies.jax_policy import Policy
from pmvla_jax.training.flops import training_flops
from pmvla_jax.training.loop import train
from pmvla_jax.training.mesh import make_mesh
from pmvla_jax.training.recipe import load_recipe
from pmvla_jax.training.startup import as_parts
from pmvla_jax.training.train_step import Trainer
from pmvla_jax.training.trainable import peak_rate, run_parameters
from tests.support import PAIR, ROOT, TINY, case_observation, cli, close, metrics, stored_tensors

SETTINGS = {
    "init_from": str(TINY),
    "data.root": str(PAIR),
    "data.workers": 0,
    "model.horizon": 8,
    "model.images.canvas": "[64,64]",
    "lora.rank": 4,
    "optimizer.rates": dict.fromkeys(("rgb_tower", "pointmap_tower", "backbone", "expert"), 3e-3),
    "optimizer.ema_decay": 0.5,
    "loss.noise_levels": 2,
    "dtype": "float32",
    "remat": "none",
    "steps": 3,
    "batch_size": 2,
    "log_every": 1,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    train(load_recipe("finetune:augment", SETTINGS), folder)
    return folder


@pytest.fixture(scope="module")
def unmerged(run, tiny):
    recipe = load_recipe("finetune", SETTINGS)
    trainer = Trainer(recipe, tiny.spec.architecture, make_mesh(recipe), False)
    saver = run_folder.Saver(run, 1, as_parts(trainer.abstract_state))
    parts = jax.device_get(saver.restore(3))
    saver.close()
    return flatten(parts["params"]), flatten(parts["ema"])


@pytest.mark.slow
def test_only_adapters_and_the_experts_ends_change(run, unmerged, tiny_params):
    (trained, _), first = unmerged, flatten(tiny_params)
    changed = {path for path in first if not np.array_equal(first[path], trained[path])}
    assert {path.split("/")[1] for path in changed} == {
        *("time_encoder", "state_encoder", "action_input", "action_encoder", "positions", "decoder")
    }
    moved = {path.split("/")[0] for path in trained if path.endswith("adapter_out") and trained[path].any()}
    assert moved == {"rgb_tower", "pointmap_tower", "backbone", "expert"}
    assert np.isfinite(metrics(run)).all()


@pytest.mark.slow
def test_loading_merges_what_training_kept_apart(run, unmerged):
    merged, observation = load_policy(run, "float32"), case_observation(np.random.default_rng(0))
    apart = Policy(merged.spec, jax.tree.map(jax.numpy.asarray, unmerged[0]), "float32")
    close(merged.act(observation), apart.act(observation), 1e-4)

    path, (trained, averaged) = "backbone/groups/stack/layer_0/up/", unmerged
    wanted = {path + "kernel": abstract_parameters(merged.spec.architecture)[path + "kernel"]}
    change = averaged[path + "adapter_out"] @ averaged[path + "adapter_in"]
    assert np.abs(change).max() > 1e-4
    close(
        run_folder.load_parameters(run, 3, wanted, ema=True)[path + "kernel"],
        trained[path + "kernel"] + change,
        1e-6,
    )


@pytest.mark.slow
def test_an_export_matches_in_pytorch_without_jax(run, tmp_path):
    cli("export", run, tmp_path / "out", "--no-check")
    assert stored_tensors(tmp_path / "out").keys() == stored_tensors(TINY).keys()
    policy, observation = load_policy(run, "float32"), case_observation(np.random.default_rng(0))
    planned = dataclasses.replace(observation, plan=policy.act(observation, 1)[2:], committed=2)
    np.savez(tmp_path / "jax.npz", plan=planned.plan, actions=[policy.act(observation), policy.act(planned)])
    code = """
import dataclasses, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "orbax", "grain"]))
import numpy as np, pmvla_jax
from tests.support import case_observation, close

policy, seen = pmvla_jax.pytorch.load_policy(sys.argv[1] + "/out"), case_observation(np.random.default_rng(0))
stored = np.load(sys.argv[1] + "/jax.npz")
planned = dataclasses.replace(seen, plan=stored["plan"], committed=2)
close([policy.act(seen), policy.act(planned)], stored["actions"], 1e-4)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=ROOT)


@pytest.mark.parametrize(("method", "passes"), [("full", (3, 3)), ("lora", (2, 2)), ("frozen", (1.1, 2.9))])
def test_what_is_frozen_is_held_in_bfloat16_and_costs_less(method, passes, tiny):
    recipe, architecture = load_recipe(f"finetune:{method}"), tiny.spec.architecture
    for path, like in run_parameters(recipe, architecture).items():
        if path.endswith(("kernel", "embedding")) and not path.startswith("unused"):
            assert (like.dtype == "bfloat16") == (not peak_rate(recipe, path)), path
    assert bool(peak_rate(recipe, "backbone/embedding")) == (method == "full")
    counts = {"examples": 1, "tokens": 172, "images": 2, "pointmaps": 2, "chunks": 1}
    counts |= {"answer_tokens": 0, "action_tokens": 0}
    own, full = (training_flops(r, architecture, (256, 256), counts) for r in (recipe, load_recipe("libero")))
    assert passes[0] - 1e-9 <= 3 * own / full <= passes[1] + 1e-9


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("finetune", {"model.fresh": "[expert]"}, "new expert has to train in full"),
        ("finetune", {"init_from": None}, "needs init_from"),
        ("finetune:full,lora", {}, "Choose one"),
        ("finetune:augmented", {}, "Did you mean 'augment'"),
    ],
)
def test_adapters_that_could_not_learn_are_refused(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe, overrides)
