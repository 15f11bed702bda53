# shellcheck shell=bash
# Sourced by the launchers. It takes --dry-run off the front of their arguments.

pmvla=${PMVLA:-pmvla}
preempted=75 # What `pmvla train` exits with after it has saved on a signal.
dry_run=false
if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi
export pmvla preempted

usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
  exit 2
}

# Runs a command, or prints it in a dry run.
run() {
  if $dry_run; then
    printf '%q ' "$@"
    echo
  else
    "$@"
  fi
}

# A trapped signal ends `wait` early, while the process is still saving.
await() {
  while kill -0 "$1" 2>/dev/null; do
    wait "$1" || true
  done
  wait "$1"
}
