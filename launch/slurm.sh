#!/usr/bin/env bash
# Submits one job to Slurm, with one process a GPU. It saves and requeues on preemption and before its time limit.
#   launch/slurm.sh [--dry-run] NODES GPUS_A_NODE [arguments of `pmvla train`]
# Slurm's own variables choose the rest, such as SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_TIMELIMIT.
# CPUS_A_TASK defaults to 12. With 0 GPUs, each node runs one process on its CPUs.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

[[ ${1:-} =~ ^[1-9][0-9]*$ && ${2:-} =~ ^[0-9]+$ ]] || usage
nodes=$1 gpus=$2
shift 2

options=(--job-name=pmvla "--nodes=$nodes" "--ntasks-per-node=$((gpus > 0 ? gpus : 1))"
  "--cpus-per-task=${CPUS_A_TASK:-12}" --requeue --open-mode=append --signal=TERM@300)
((gpus == 0)) || options+=("--gpus-per-node=$gpus")

script="#!/usr/bin/env bash
trap '' TERM
srun --cpus-per-task=\"\$SLURM_CPUS_PER_TASK\" $(printf '%q ' "$pmvla" train --distributed "$@")
status=\$?
if ((status == $preempted)); then scontrol requeue \"\$SLURM_JOB_ID\"; fi
exit \$status"

run sbatch "${options[@]}" <<<"$script"
! $dry_run || echo "$script"
