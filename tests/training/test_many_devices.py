"""Meshes, processes, kills and full disks, through real commands."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
from etils import epath

from pmvla_jax.checkpoints.run_folder import steps_in
from tests.support import PMVLA, ROOT, flags, metrics, micro, pmvla

pytestmark = pytest.mark.slow

STEPS = 12
KILLS = int(os.environ.get("PMVLA_KILLS", 3))
SETTINGS = {
    "steps": STEPS,
    "batch_size": 16,
    "checkpoint_every": 2,
    "keep_checkpoints": 2,
    "remat": "products",
    "data.examples_per_row": 2,
    "data.row_tokens": None,
    "optimizer.ema_decay": 0.9,
    "optimizer.epsilon": 1e-5,  # Otherwise Adam turns rounding in a gradient near zero into a whole step.
}
TERMS = ("loss", "answer_loss", "action_token_loss", "flow_loss")


def command(tabletop, folder, stage="stage2", **changes):
    own = {"model.expert.dropout": 0.2} if stage == "stage2" else {}
    return [
        "train",
        "--config",
        f"demo:{stage}",
        "--workdir",
        str(folder),
        *flags(micro(tabletop, **SETTINGS | own | changes)),
    ]


def devices(count):
    return {"JAX_NUM_CPU_DEVICES": str(count)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@contextlib.contextmanager
def started(*commands):
    processes = [
        subprocess.Popen([*PMVLA, *arguments], stderr=subprocess.PIPE, text=True) for arguments in commands
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def as_hosts(arguments, count):
    address = f"127.0.0.1:{free_port()}"
    return [
        [
            *arguments,
            f"--coordinator={address}",
            f"--processes={count}",
            f"--process={index}",
            "--peer-timeout=30",
        ]
        for index in range(count)
    ]


def wait_for_step(folder, step, process):
    path, deadline = folder / "metrics.jsonl", time.monotonic() + 600
    while not (path.exists() and f'"step": {step},' in path.read_text()):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_same_losses(folder, reference):
    assert metrics(folder, "step") == metrics(reference, "step")
    for term in TERMS:
        np.testing.assert_allclose(metrics(folder, term), metrics(reference, term), rtol=2e-4)


@pytest.fixture(scope="module")
def alone(tabletop, tmp_path_factory):
    folders = {stage: tmp_path_factory.mktemp(stage) for stage in ("stage1", "stage2")}
    with started(
        *(command(tabletop, folder, stage, keep_checkpoints=9) for stage, folder in folders.items())
    ) as processes:
        for process in processes:
            assert process.wait() == 0, process.stderr.read()
    return folders


def halfway(folder, tmp_path):
    """A finished run as it was at step 6."""
    shutil.copytree(folder, tmp_path / "run")
    for step in range(8, STEPS + 1, 2):
        shutil.rmtree(tmp_path / "run" / "checkpoints" / str(step))
    return tmp_path / "run"


MESHES = [(r, 8 // (r * t), t) for r in (1, 2, 4, 8) for t in (1, 2, 4, 8) if r * t <= 8]


@pytest.mark.parametrize("mesh", MESHES if os.environ.get("PMVLA_ALL_MESHES") else [(2, 2, 2)], ids=str)
def test_a_mesh_gives_the_losses_of_one_device(mesh, alone, tabletop, tmp_path):
    shape = {f"mesh.{axis}": size for axis, size in zip(("replica", "fsdp", "tensor"), mesh, strict=True)}
    pmvla(*command(tabletop, tmp_path, **shape), env=devices(8))
    assert_same_losses(tmp_path, alone["stage2"])


def test_resuming_on_three_devices_with_accumulation(alone, tabletop, tmp_path):
    folder = halfway(alone["stage2"], tmp_path)
    assert "4 empty ones" in pmvla(*command(tabletop, folder, accumulation=2), env=devices(3)).stderr
    assert_same_losses(folder, alone["stage2"])


PROCESSES = [("stage1", 4), ("stage2", 2)] + [("stage1", 2), ("stage2", 4)] * bool(
    os.environ.get("PMVLA_ALL_MESHES")
)


@pytest.mark.parametrize(("stage", "count"), PROCESSES)
def test_processes_give_the_losses_of_one(stage, count, alone, tabletop, tmp_path):
    environment = os.environ | {
        "PMVLA": os.path.join(os.path.dirname(PMVLA[0]), "pmvla"),
        "PMVLA_PORT": free_port(),
    }
    subprocess.run(
        [ROOT / "launch/local.sh", str(count), *command(tabletop, tmp_path, stage)[1:]],
        env=environment,
        check=True,
        timeout=900,
    )
    assert_same_losses(tmp_path, alone[stage])
    pmvla("export", "--no-check", tmp_path, tmp_path / "export")  # Their checkpoint loads on one device.


def test_a_preempted_or_killed_host_loses_nothing(alone, tabletop, tmp_path):
    arguments = command(tabletop, tmp_path, checkpoint_every=100)
    with started(*as_hosts(arguments, 2)) as hosts:
        wait_for_step(tmp_path, 2, hosts[0])
        hosts[1].terminate()
        assert [host.wait(120) for host in hosts] == [75, 75]
    (saved,) = steps_in(epath.Path(tmp_path))
    assert 2 <= saved < STEPS - 2

    with started(*as_hosts(arguments, 2)) as hosts:
        wait_for_step(tmp_path, saved + 1, hosts[0])
        hosts[1].kill()
        assert hosts[0].wait(120) == 1
        assert "Another host of this job has stopped" in hosts[0].stderr.read()
    assert steps_in(epath.Path(tmp_path)) == [saved]
    pmvla(*arguments)
    assert_same_losses(tmp_path, alone["stage2"])


def test_a_signal_saves_first(alone, tabletop, tmp_path):
    arguments = command(tabletop, tmp_path, checkpoint_every=100, **{"data.workers": 1})
    with subprocess.Popen([*PMVLA, *arguments], stderr=subprocess.PIPE, start_new_session=True) as job:
        wait_for_step(tmp_path, 1, job)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(120) == 75, job.stderr.read()
    assert steps_in(epath.Path(tmp_path)) == metrics(tmp_path, "step")[-1:]
    pmvla(*arguments)
    assert metrics(tmp_path) == metrics(alone["stage2"])


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_resumes_bit_for_bit(seed, alone, tabletop, tmp_path):
    """Every other kill waits for a save to be under way."""
    rng, arguments = random.Random(seed), command(tabletop, tmp_path)
    with started(arguments) as (job,):
        wait_for_step(tmp_path, rng.randrange(1, STEPS - 3), job)
        while seed % 2 == 0 and not list((tmp_path / "checkpoints").glob("*tmp*")):
            assert job.poll() is None
        time.sleep(rng.uniform(0, 0.15))
        job.kill()
    pmvla(*arguments)
    for term in TERMS:
        assert metrics(tmp_path, term) == metrics(alone["stage2"], term)
    assert steps_in(epath.Path(tmp_path)) == [STEPS - 2, STEPS]


def test_a_full_disk_is_named_and_loses_no_checkpoint(alone, tabletop, tmp_path):
    source, disk = halfway(alone["stage2"], tmp_path), tmp_path / "disk"
    disk.mkdir()
    used = sum(path.stat().st_size + 4096 for path in source.rglob("*"))
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={used + 500_000}", "tmpfs", disk], check=False
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        folder = shutil.copytree(source, disk / "run")
        printed = pmvla(*command(tabletop, folder), status=1, timeout=600).stderr
        assert "the disk is full. Step 6 is safe" in printed
        assert "Traceback" not in printed
        subprocess.run(["mount", "-o", "remount,size=500M", disk], check=True)
        pmvla(*command(tabletop, folder))
        assert metrics(folder) == metrics(alone["stage2"])
    finally:
        subprocess.run(["umount", disk], check=True)


def test_held_out_scores_and_a_trace(tabletop, tmp_path):
    changes = {
        "steps": 6,
        "held_out_every": 3,
        "held_out_questions": 3,
        "data.held_out_every": 4,
        "profile_at": 2,
    }
    pmvla(*command(tabletop, tmp_path, "stage1", **changes), env=devices(2))
    first, second = metrics(tmp_path, "held_out/loss")
    assert second < first
    assert metrics(tmp_path, "held_out/position/count") == [3, 3]
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
