#!/usr/bin/env bash
# Trains on a TPU pod, and asks for the pod again after a preemption. Keep --workdir and the data in a bucket.
#   launch/tpu.sh [--dry-run] NAME ZONE ACCELERATOR_TYPE RUNTIME_VERSION [arguments of `pmvla train`]
# INSTALL is the command that installs pmvla on a host. SLICES defaults to 1, and ATTEMPTS to 20.
# The pod is deleted when this script ends.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

(($# > 4)) || usage
name=$1 zone=$2 accelerator=$3 runtime=$4
shift 4
install=${INSTALL:?Set INSTALL to the command that installs pmvla on a host.}
nodes=("--node-id=$name")
((${SLICES:-1} == 1)) || nodes=("--node-prefix=$name" "--node-count=$SLICES")

tpu() { run gcloud compute tpus queued-resources "$1" "$name" "--zone=$zone" --quiet "${@:2}"; }
state() { if $dry_run; then echo ACTIVE; else tpu describe '--format=value(state.state)'; fi; }
everywhere() { tpu ssh --node=all --worker=all --batch-size=4096 "--command=$1"; }
release() { tpu delete --force; }

for ((attempt = 1; attempt <= ${ATTEMPTS:-20}; attempt++)); do
  tpu create "${nodes[@]}" "--accelerator-type=$accelerator" "--runtime-version=$runtime" --spot
  trap release EXIT # Only a pod that this script created.
  until [[ $(state) =~ ^(ACTIVE|FAILED|SUSPENDED)$ ]]; do sleep "${POLL_SECONDS:-30}"; done

  if [[ $(state) == ACTIVE ]]; then
    everywhere "$install && $(printf '%q ' "$pmvla" train --distributed "$@")" && exit
    sleep "${POLL_SECONDS:-30}" # The state lags a preemption.
    if [[ $(state) == ACTIVE ]]; then
      echo "The job failed on a pod that is still up, so it is not started again." >&2
      exit 1
    fi
  fi
  trap - EXIT
  release
done
exit 1
