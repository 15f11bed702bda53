import dataclasses
import json
import subprocess

import jax
import pytest

from pmvla_jax.formats.architecture import SIZES, ExpertArchitecture
from pmvla_jax.training.flops import forward_flops
from pmvla_jax.training.hardware import HARDWARE
from pmvla_jax.training.planning.estimates import estimate_step_seconds
from pmvla_jax.training.planning.programs import ProgramCounts, count_program
from tests.support import PAIR, PMVLA, TINY, cli, pmvla, refusal


def plan(capsys, *arguments):
    cli("plan", "--json", "--estimate", *arguments)
    return json.loads(capsys.readouterr().out)


def test_flops_are_near_those_counted_on_the_authors_model():
    """They need about 5.9 TFLOP for a LIBERO sample, without recomputation and repeated keys and values."""
    counts = {
        "examples": 1,
        "tokens": 172,
        "images": 2,
        "pointmaps": 2,
        "chunks": 1,
        "answer_tokens": 0,
        "action_tokens": 0,
    }
    architecture = dataclasses.replace(SIZES["4B"], expert=ExpertArchitecture(10, 11, 8))
    assert 3 * sum(forward_flops(architecture, (256, 256), counts, 8).values()) == pytest.approx(
        5.9e12, rel=0.03
    )


def test_a_programs_loops_multiply_its_work():
    def chain(x, weights):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, weights)[0]

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((3, 16), (5, 16, 16)))
    assert (
        count_program(jax.jit(chain).lower(*shapes).compile().as_text()).matmul_flops == 5 * 2 * 3 * 16 * 16
    )


def test_an_estimate_says_so_and_its_advice_works(capsys):
    result = plan(capsys, "--config", "libero", "--hardware", "v6e:4")
    assert (result["compiled"], result["fits"]) == (False, False)
    advised = plan(capsys, "--config", "libero", "--hardware", "v6e:4", *result["advice"].split()[1:])
    assert (advised["fits"], advised["advice"]) == (True, None)
    assert "more devices" in plan(capsys, "--config", "stage2", "--hardware", "v5e:1")["advice"]
    cli("plan", "--estimate", "--config", "stage1", "--hardware", "v5p:256", "--slices", 2)
    assert "an estimate;" in capsys.readouterr().out


def test_data_on_disk_is_measured(capsys):
    result = plan(
        capsys,
        "--config",
        "libero",
        "--hardware",
        "h100:1",
        f"--config.init_from={TINY}",
        f"--config.data.root={PAIR}",
    )
    assert result["assumptions"] == []
    assert result["peak_gib"] < 2


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        ("h10:8", "Did you mean 'h100'"),
        ("h100", "needs a count"),
        ("h100:12", "hosts"),
        ("v5e:6", "power of two"),
    ],
)
def test_bad_hardware_is_named(hardware, message, capsys):
    assert message in refusal(capsys, "plan", "--config", "libero", "--hardware", hardware)


def test_the_step_time_follows_flops_bytes_kernels_and_collectives():
    counts = ProgramCounts(1e14, 10_000, 3e11, 2e11, {"all-gather bf16": 1e10}, 0)
    seconds = estimate_step_seconds(counts, HARDWARE["h100"])
    assert seconds > 1e14 / 989e12 + 2e11 / 3.35e12  # The vendor's peaks are a lower bound.
    assert estimate_step_seconds(counts, HARDWARE["h200"]) < seconds  # Only its bandwidth differs.
    for change in (
        {"matmul_flops": 2e14},
        {"kernels": 20_000},
        {"collective_bytes": {"all-gather bf16": 2e10}},
    ):
        assert estimate_step_seconds(dataclasses.replace(counts, **change), HARDWARE["h100"]) > seconds


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "unroll"), [("libero", True), ("stage2", False)])
def test_the_full_size_step_compiled_for_eight_h100s(recipe, unroll):
    arguments = ("--config", recipe, "--hardware", "h100:8", f"--config.unroll={unroll}", "--json")
    result = json.loads(pmvla("plan", *arguments).stdout)
    assert result["compiled"], "install the `cuda` extra"
    assert (result["fits"], result["involuntary_reshardings"]) == (True, 0)
    assert result["executed_flops"] <= (1.08 if unroll else 1.15) * result["needed_flops"]
    assert result["kernels"] < 30_000 * result["accumulation"]
    assert result["blocking_collective_bytes"] < 1000
    if unroll:
        assert result["moved_bytes"] < 430e9
    traffic = result["collectives"]
    weight_bytes = 2 * 5.3e9 * result["accumulation"]
    # Weights are gathered once, and again for remat, and their gradients are scattered once.
    gather_count = 1 if result["remat"] == "none" else 2
    assert 0.8 < traffic.pop("all-gather bf16") / (gather_count * weight_bytes) < 1.05
    assert 0.8 < traffic.pop("reduce-scatter bf16") / weight_bytes < 1.1
    assert sum(traffic.values()) < 0.1 * weight_bytes  # Mostly the embedded tokens, in float32.


@pytest.mark.slow
def test_the_full_size_adapters_fit_one_card_of_24_gb():
    result = json.loads(pmvla("plan", "--config", "finetune", "--hardware", "rtx4090:1", "--json").stdout)
    assert (result["compiled"], result["fits"]) == (True, True)
    assert result["peak_gib"] * 2**30 < 24e9


@pytest.mark.slow
def test_the_full_size_steps_lower_for_256_tpus():
    code = """
import jax
jax.config.update("jax_num_cpu_devices", 256)
from pmvla_jax.training.mesh import make_mesh
from pmvla_jax.training.planning.planner import trace_step
from pmvla_jax.training.planning.workload import workload
from pmvla_jax.training.recipe import load_recipe

for name in ("stage1", "stage2", "libero", "robocasa"):
    recipe = load_recipe(name)
    step = trace_step(recipe, workload(recipe), make_mesh(recipe), "tpu")
    text = step.lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 256" in text and "x2560xbf16>" in text
"""
    subprocess.run([PMVLA[0], "-c", code], check=True)
