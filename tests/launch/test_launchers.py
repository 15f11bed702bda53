"""The launchers' own logic, against stand-ins that record what they are asked."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT

AWKWARD = "--workdir=my runs/$(touch pwned); 'x'"
POD = ["pod", "us-east5-a", "v5p-512", "v2-alpha-tpuv5"]


def launch(script, *arguments, tools=None, status=0, **variables):
    path = os.pathsep.join([str(tools or ""), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "INSTALL": "true", "POLL_SECONDS": "0", **variables}
    result = subprocess.run(
        [ROOT / "launch" / script, *arguments], capture_output=True, text=True, env=environment, cwd=tools
    )
    assert result.returncode == status, result.stderr
    return result.stdout


def tool(folder, name, body):
    (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
    (folder / name).chmod(0o755)


def test_shellcheck():
    scripts = [*sorted(ROOT.glob("launch/*.sh")), ROOT / ".ci/run"]
    subprocess.run(
        [os.path.join(os.path.dirname(sys.executable), "shellcheck"), *scripts], check=True, cwd=ROOT
    )


@pytest.mark.parametrize("script", ["local.sh", "slurm.sh", "tpu.sh", "convert_array.sh"])
def test_a_launcher_without_arguments_explains_itself(script):
    assert launch(script, status=2) == ""


def test_dry_runs_print_the_commands():
    lines = [shlex.split(line) for line in launch("local.sh", "--dry-run", "3", AWKWARD).splitlines()]
    assert [(line[4], line[-1]) for line in lines] == [(AWKWARD, str(index)) for index in range(3)]
    assert "--nodes=4 --ntasks-per-node=8" in launch("slurm.sh", "--dry-run", "4", "8", AWKWARD)
    assert "--array=0-9" in launch("convert_array.sh", "--dry-run", "10", "droid")
    steps = [
        shlex.split(line) for line in launch("tpu.sh", "--dry-run", *POD, AWKWARD, SLICES="2").splitlines()
    ]
    assert [step[4] for step in steps] == ["create", "ssh", "delete"]
    assert "--node-count=2" in steps[0]


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (75, True)])
def test_slurm_requeues_only_after_a_save(status, requeued, tmp_path):
    tool(tmp_path, "sbatch", "SLURM_JOB_ID=7 SLURM_CPUS_PER_TASK=1 bash")
    tool(tmp_path, "srun", f'printf "%s\\n" "$@"; exit {status}')
    tool(tmp_path, "scontrol", 'echo "$@"')
    printed = launch("slurm.sh", "1", "8", AWKWARD, tools=tmp_path, status=status).splitlines()
    assert AWKWARD in printed
    assert ("requeue 7" in printed) == requeued
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize(
    ("after_failure", "calls", "status"),
    [("SUSPENDED", "create ssh delete create ssh delete", 0), ("ACTIVE", "create ssh delete", 1)],
)
def test_a_pod_is_requested_again_only_after_a_preemption(after_failure, calls, status, tmp_path):
    body = f"""
    case $4 in
      describe) cat state; exit ;;
      create) echo ACTIVE > state ;;
      ssh) [[ -e failed ]] || {{ touch failed; echo {after_failure} > state; echo ssh; exit 1; }} ;;
    esac
    echo "$4"
    """
    tool(tmp_path, "gcloud", body)
    assert launch("tpu.sh", *POD, AWKWARD, tools=tmp_path, status=status).split() == calls.split()
