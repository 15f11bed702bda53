#!/usr/bin/env bash
# Installs a wheel of this checkout, and then its git URL, into the environment $1. Each has to run elsewhere.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
bin=$(cd "$1/bin" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export JAX_PLATFORMS=cpu JAX_COMPILATION_CACHE_DIR="$scratch/compiled" HF_HUB_OFFLINE=1

cd "$scratch"
# Through a source archive, as a release is built.
"$bin/python" -m build --outdir dist "$checkout" >/dev/null
for package in dist/*.whl "git+file://$checkout"; do
  "$bin/pip" uninstall --quiet --yes pmvla_jax
  "$bin/pip" install --quiet "$package"
  rm -rf demo run
  "$bin/pmvla" demo --quick --workdir demo
  "$bin/pmvla" train --config demo --workdir run --config.data.root=demo/quick/data --config.steps=3
  grep --quiet success_rate demo/result.json
  grep --quiet '"step": 3' run/metrics.jsonl
done
