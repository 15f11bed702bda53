import collections
import dataclasses

import jax
import numpy as np
import pytest
import torch
import transformers

from pmvla_jax import View
from pmvla_jax.checkpoints.initialisation import initial_parameters
from pmvla_jax.configs.ablations import VARIANTS
from pmvla_jax.data.discovery import discover
from pmvla_jax.data.stores import EpisodeShare, episodes_of
from pmvla_jax.formats.encoders import read_encoder
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.formats.release import incompatibilities
from pmvla_jax.formats.tensor_names import parameter_table
from pmvla_jax.inputs.images import to_canvas
from pmvla_jax.model.encoders import Vit
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.params import abstract_parameters, flatten, unflatten
from pmvla_jax.training.mesh import make_mesh
from pmvla_jax.training.planning.planner import trace_step
from pmvla_jax.training.planning.workload import workload
from pmvla_jax.training.recipe import load_recipe
from tests import synthetic
from tests.support import PAIR, TINY, close

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 16,
}


def siglip():
    text = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "vocab_size": 8,
    }
    model = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=text, vision_config=SIZES | {"image_size": 64})
    )
    return model, model.vision_model, (64, 64)


def dino():
    model = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**SIZES, num_register_tokens=4))
    return model, model, (64, 96)


@pytest.mark.parametrize("build", [siglip, dino])
def test_published_encoders_match_transformers(build, tiny, tmp_path):
    torch.manual_seed(0)
    model, tower, (height, width) = build()
    with torch.no_grad():
        for weight in model.eval().parameters():
            weight.normal_(0, 0.5 if weight.ndim == 1 else 1.5 * weight[0].numel() ** -0.5)
    model.save_pretrained(tmp_path)
    architecture = dataclasses.replace(tiny.spec.architecture, encoder=read_encoder(str(tmp_path)))
    spec, wanted = (
        dataclasses.replace(tiny.spec, architecture=architecture),
        abstract_parameters(architecture),
    )
    assert {path: leaf.shape for path, leaf in wanted.items()} == {
        entry.path: entry.shape for entry in parameter_table(architecture)
    }
    params = unflatten(initial_parameters(spec, wanted, tiny, (), 0, second_encoder=str(tmp_path)))[
        "pointmap_tower"
    ]

    images = np.random.default_rng(0).normal(size=(2, height, width, 3)).astype(np.float32)
    vit = Vit(architecture.encoder, 32, 72, ExecutionConfig("float32"))
    tokens, inside = jax.jit(
        lambda: vit.apply(
            {"params": params}, images, capture_intermediates=lambda m, _: m.name == "final_norm"
        )
    )()
    with torch.no_grad():
        expected = (
            tower(torch.tensor(images).permute(0, 3, 1, 2))
            .last_hidden_state[:, -height * width // 256 :]
            .numpy()
        )
    in_merge_order = (
        expected.reshape(2, height // 32, 2, width // 32, 2, 32).swapaxes(2, 3).reshape(expected.shape)
    )
    close(inside["intermediates"]["final_norm"]["__call__"][0], in_merge_order, 5e-5)
    assert tokens.shape == (2, height * width // 1024, 72)
    assert "second encoder" in incompatibilities(spec)[0]


def test_a_random_tower_is_the_only_thing_drawn_anew(tiny, tiny_params):
    leaves = initial_parameters(
        tiny.spec, abstract_parameters(tiny.spec.architecture), tiny, (), 0, second_encoder="random"
    )
    for path, stored in flatten(tiny_params).items():
        assert np.array_equal(leaves[path], stored) != path.startswith("pointmap_tower/"), path
    assert incompatibilities(tiny.spec) == []


def test_each_kind_of_geometry():
    depth, _ = synthetic.render(synthetic.FRONT, size=(64, 64))
    view = View(np.full((64, 64, 3), 51, np.uint8), depth, synthetic.INTRINSICS, synthetic.FRONT)
    fx, fy, cx, cy = synthetic.LENS
    x, y, z = (40.5 - cx) / fx, (30.5 - cy) / fy, depth[30, 40]
    expected = {"depth": [z] * 3, "depth_ray": [x, y, z], "camera": [x * z, y * z, z], "rgb": [-0.6] * 3}
    expected["base"] = (synthetic.FRONT @ [x * z, y * z, z, 1])[:3]
    for geometry, values in expected.items():
        close(to_canvas(view, ImageFormat((64, 64), geometry=geometry)).points[30, 40], values, 1e-3)
    assert to_canvas(view, ImageFormat((64, 64), geometry="none")).points is None


@pytest.mark.parametrize("variant", ["no_geometry", "linear,second_rgb"])
def test_a_variants_step_traces(variant):
    recipe = load_recipe(
        f"ablations:libero,{variant}", {"init_from": str(TINY), "data.root": str(PAIR), "batch_size": 2}
    )
    work = workload(recipe)
    assert work.counts["pointmaps"] == (0 if variant == "no_geometry" else 4)
    assert trace_step(recipe, work, make_mesh(recipe), "cpu").out_info[1]["loss"].shape == ()


def test_every_variant_is_a_recipe():
    assert len({repr(load_recipe(f"ablations:{variant}")) for variant in VARIANTS}) == len(VARIANTS)


def test_a_share_of_episodes_keeps_every_instruction(tabletop):
    (store,) = discover(str(tabletop / "episodes"))
    half = EpisodeShare(store, 0.5)
    whole, kept = (
        collections.Counter(episode.instructions[0][0] for episode in episodes_of([own]))
        for own in (store, half)
    )
    assert half.clips == 12
    assert all(abs(kept[text] - count / 2) <= 0.5 for text, count in whole.items())
    assert half.find_frame(half.frames - 1) == (11, len(half.episode(11).steps) - 1)
