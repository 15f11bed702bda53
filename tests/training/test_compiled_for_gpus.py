"""Counts in executables for an absent H100. `make test-compilers` runs them on several JAX versions."""

import dataclasses
import importlib.util
import re

import pytest

from pmvla_jax.formats.architecture import LAYER_GROUP, Architecture, TextArchitecture, VisionArchitecture
from pmvla_jax.model.layers import CAN_PIN_LAYOUTS
from pmvla_jax.training.planning import plan
from pmvla_jax.training.planning.programs import count_kernels
from pmvla_jax.training.planning.targets import parse_target
from pmvla_jax.training.recipe import load_recipe

pytestmark = pytest.mark.slow

ARCHITECTURE = Architecture(
    TextArchitecture(512, 1792, LAYER_GROUP * 2, 2, 1, 4, 4, vocabulary=512),
    VisionArchitecture(width=128, mlp_width=256, depth=2, heads=2, positions=64),
)
TOKENS = 8 * 184
KERNELS_PER_LAYER = 11  # The Mosaic kernels of one delta-rule layer, in both passes.


def compile_step(hardware, **overrides):
    recipe = load_recipe("libero", {"init_from": None, "model.expert.width": 64, **overrides})
    model = dataclasses.replace(recipe.model, architecture=ARCHITECTURE)
    result, hlo_text = plan(dataclasses.replace(recipe, model=model), parse_target(hardware))
    assert result.compiled, "install the `cuda` extra"
    return hlo_text


def count_mlp_matmuls(hlo_text):
    """Counts the launches whose FLOPs are those of one of a layer's MLP matmuls."""
    flops = 2 * TOKENS * ARCHITECTURE.text.width * ARCHITECTURE.text.mlp_width
    kernels = count_kernels(hlo_text).values()
    return sum(kernel.launches for kernel in kernels if kernel.matmul_flops == flops * kernel.launches)


def test_a_scan_computes_each_matmul_once():
    hlo_text = compile_step("h100:1", batch_size=8, unroll=False, kernels=False)
    assert count_mlp_matmuls(hlo_text) == 8 * 3 * 3


def test_unrolled_layers_skip_the_unread_last_layer_and_keep_activations_sharded_and_row_major():
    hlo_text = compile_step("h100:2", batch_size=16)
    assert count_mlp_matmuls(hlo_text) == 7 * 3 * 3
    assert "bf16[32,256,128]" not in hlo_text  # The towers' activations of both devices.
    if CAN_PIN_LAYOUTS:
        assert set(re.findall(r"bf16\[16,256,128\]\{([\d,]+)", hlo_text)) == {"2,1,0"}
    # Each distinct Mosaic kernel takes seconds to compile, so the layers must share them.
    kernel_hashes = set(re.findall(r"kernel_hash = (.{60})", hlo_text))
    if importlib.util.find_spec("jla"):
        assert KERNELS_PER_LAYER <= len(kernel_hashes) < 2 * KERNELS_PER_LAYER
