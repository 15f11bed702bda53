"""Real LIBERO, as `make install-simulators` sets it up."""

import collections
import json
import os
import subprocess

import pytest

from pmvla_jax.serving.server import Server, Settings
from tests.support import PMVLA, ROOT, TINY, pmvla

pytestmark = pytest.mark.slow

GL = {"MUJOCO_GL": "osmesa"}
CLIENT = ROOT / ".venv-client" / "bin"
ABOUT = {"checkpoint": "tiny", "dtype": "float32", "rotary": "bfloat16", "jax": "none"}


def test_a_scripted_expert_succeeds_through_the_whole_action_path():
    """In a process of its own, since MuJoCo chooses its renderer on import."""
    episodes = int(os.environ.get("PMVLA_EXPERT_EPISODES", 20))
    script = [PMVLA[0], "-m", "tests.evaluation.replay_expert", str(episodes)]
    printed = subprocess.run(
        script, env=os.environ | GL, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    outcomes = json.loads(printed.splitlines()[-1])
    assert len(outcomes) == episodes
    assert sum(outcomes) >= 0.8 * episodes, outcomes


def test_libero_runs_in_process(tmp_path):
    options = [
        "--only",
        "libero_spatial/.*between",
        "--episodes",
        1,
        "--seeds",
        7,
        "--workers",
        1,
        "--dtype",
        "float32",
    ]
    pmvla("eval", TINY, "--benchmark", "libero", "--workdir", tmp_path, *options, env=GL)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["episodes"], summary["protocol_episodes"], summary["rotary"]) == (1, 6000, "bfloat16")
    assert summary["by_suite"]["libero_spatial"]["paper"] == pytest.approx(0.994)
    assert json.loads((tmp_path / "episodes.jsonl").read_text())["steps"] == 220


def test_an_environment_with_old_numpy_and_no_jax_drives_the_server(policy, tmp_path):
    check = "import importlib.util; assert not importlib.util.find_spec('jax')"
    subprocess.run([CLIENT / "python", "-c", check], check=True)
    with Server(policy, Settings(batch_sizes=(1,), instruction_tokens=(96,)), ABOUT).in_background() as url:
        options = [
            "--only",
            "libero_object/.*ketchup",
            "--episodes",
            "1",
            "--seeds",
            "7",
            "--workdir",
            tmp_path,
        ]
        subprocess.run(
            [CLIENT / "pmvla", "eval", url, "--benchmark", "libero", *options],
            env=os.environ | GL,
            check=True,
        )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["episodes"] == 1
    assert summary["versions"]["numpy"].startswith("1.23")


def test_libero_plus_has_the_published_counts():
    from pmvla_jax.evaluation.protocols import BENCHMARKS

    counts = collections.Counter(trial.perturbation for trial in BENCHMARKS["libero-plus"].trials(seeds=[7]))
    wanted = {
        "background": 1076,
        "robot": 1550,
        "camera": 1599,
        "language": 1537,
        "noise": 1601,
        "layout": 1525,
        "light": 1142,
    }
    assert counts == wanted
