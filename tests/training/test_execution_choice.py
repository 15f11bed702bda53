import pytest

from pmvla_jax.training.execution_choice import StepShape, list_fitting_executions
from pmvla_jax.training.hardware import GIB
from pmvla_jax.training.planning.workload import workload
from pmvla_jax.training.recipe import load_recipe


def choose_execution(recipe_name, device_count, platform, memory_gib, **overrides):
    recipe = load_recipe(recipe_name, overrides)
    work = workload(recipe)
    shape = StepShape(work.architecture, work.row, work.has_token_loss, (1, device_count, 1))
    chosen = list_fitting_executions(recipe, shape, platform, memory_gib and memory_gib * GIB)[0]
    return chosen, shape.estimate_peak_bytes(chosen) / GIB


def test_less_memory_gives_smaller_microbatches_and_more_remat():
    choices = [choose_execution("libero", 8, "gpu", memory) for memory in (128, 26, 20, 16)]
    assert all(peak <= memory for (_, peak), memory in zip(choices, (128, 26, 20, 16), strict=True))
    assert (choices[0][0].accumulation, choices[0][0].remat, choices[0][0].unroll) == (1, "none", True)
    assert choices[1][0].accumulation > 1
    assert choices[-1][0].remat == "full"


def test_given_settings_are_kept_even_if_they_do_not_fit():
    chosen, peak = choose_execution("libero", 8, "gpu", 16, accumulation=2, remat="none", unroll=False)
    assert (chosen.accumulation, chosen.remat, chosen.unroll) == (2, "none", False)
    assert peak > 16


def test_lora_on_24_gb_scans_since_unrolling_would_copy_the_frozen_weights():
    assert not choose_execution("finetune", 1, "gpu", 21.6)[0].unroll
    assert choose_execution("finetune", 1, "gpu", 72)[0].unroll


def test_device_tokens_limits_the_microbatch():
    assert choose_execution("libero", 1, "gpu", 1000, device_tokens=1500)[0].accumulation == 16


@pytest.mark.parametrize(
    ("name", "platform", "devices", "accumulation"), [("libero", "cpu", 1, 4), ("stage1", "cpu", 8, 4)]
)
def test_a_cpu_scans_and_limits_the_microbatch_by_tokens(name, platform, devices, accumulation):
    chosen, _ = choose_execution(name, devices, platform, None)
    assert (chosen.accumulation, chosen.remat, chosen.unroll) == (accumulation, "products", False)
