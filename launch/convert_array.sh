#!/usr/bin/env bash
# Submits a conversion as a Slurm job array. Submitting it again resumes.
#   launch/convert_array.sh [--dry-run] JOBS [arguments of `pmvla data convert`]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

[[ ${1:-} =~ ^[1-9][0-9]*$ ]] || usage
jobs=$1
shift
run sbatch --job-name=pmvla-convert "--array=0-$((jobs - 1))" --requeue "--wrap=$(printf '%q ' "$pmvla" data convert "$@")"
