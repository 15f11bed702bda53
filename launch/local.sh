#!/usr/bin/env bash
# Runs one job as several processes on this machine.
#   launch/local.sh [--dry-run] PROCESSES [arguments of `pmvla train`]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

[[ ${1:-} =~ ^[1-9][0-9]*$ ]] || usage
processes=$1
shift
port=${PMVLA_PORT:-29500}

pids=()
trap 'kill "${pids[@]}" 2>/dev/null' TERM INT
for ((process = 0; process < processes; process++)); do
  # With GPUs, each process takes one.
  command=(env "JAX_CUDA_VISIBLE_DEVICES=$process" "$pmvla" train "$@"
    --coordinator "127.0.0.1:$port" --processes "$processes" --process "$process")
  if $dry_run; then
    run "${command[@]}"
  else
    "${command[@]}" &
    pids+=($!)
  fi
done

status=0
for pid in "${pids[@]}"; do
  await "$pid" || status=$?
done
exit "$status"
