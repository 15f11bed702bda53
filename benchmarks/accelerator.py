"""The first command to run on a new GPU or TPU: checks and benchmarks, offline, within ten minutes.

    python -m benchmarks.accelerator [--size 4B] [--output result.json]
    python -m benchmarks.accelerator --only gradient "gradient:unroll=false" "gradient:remat=full;rows=16"

After a colon, a benchmark takes recipe keys (for `predict`, fields of `ExecutionConfig`), XLA options,
`size`, `views`, `tokens` and `rows`. The script exits with 1 if a check fails.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

from pmvla_jax.bench.report import format_result
from pmvla_jax.bench.suite import BENCHMARKS, Suite, run_suite
from pmvla_jax.bench.workload import ARCHITECTURES, Settings
from pmvla_jax.formats.documents import json_bytes

CHECKS = {
    "float32": ("benchmarks.conformance:prepare_conformance", "float32"),
    "bfloat16": ("benchmarks.conformance:prepare_conformance", "bfloat16"),
    "resume": ("pmvla_jax.bench.end_to_end:prepare_resume",),
    "kernels": ("pmvla_jax.bench.kernels:prepare_kernels",),
}
COMMANDS = {
    "server": ("pmvla_jax.bench.end_to_end:prepare_serve",),
    "train": ("pmvla_jax.bench.end_to_end:prepare_train", "train", "libero"),
}
# The jobs that need the most device memory are last, when the others have released theirs.
DEFAULT_NAMES = (*CHECKS, "predict", "request", "gradient", "robocasa", "stage1", "stage2", *COMMANDS)
TARGETS = """Targets at 4B on one H200: train 66 samples/s; stage1 and stage2 40% MFU; predict 14 ms;
request 3 ms; server_start 15 s plus reading the weights; twice the speed of PyTorch."""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    benchmarks = CHECKS | BENCHMARKS | COMMANDS
    parser.add_argument("--size", choices=ARCHITECTURES, default="4B")
    parser.add_argument("--only", nargs="+", default=DEFAULT_NAMES, help=f"of {', '.join(benchmarks)}")
    parser.add_argument("--peers", nargs="*", choices=("eager", "compiled"), default=("compiled",))
    parser.add_argument(
        "--minutes", type=float, default=9.8, help="jobs that end later are listed as not run"
    )
    parser.add_argument("--compile-minutes", type=float, help="for jobs that compile side by side")
    parser.add_argument("--output", type=Path, help="the results as JSON, rewritten after each job")
    parser.add_argument("--profiles", type=Path, metavar="DIRECTORY", help="for the time of each kernel")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if options.profiles:
        options.profiles.mkdir(parents=True, exist_ok=True)

    def write_result(result: dict[str, Any]) -> None:
        if options.output:
            options.output.write_bytes(json_bytes(result))

    suite = Suite(
        Settings(options.size, "bfloat16"), options.only, options.peers, benchmarks, options.profiles
    )
    compile_minutes = options.compile_minutes or options.minutes / 2
    result = run_suite(suite, 60 * options.minutes, write_result, 60 * compile_minutes)
    print(f"\n{format_result(result)}\n{TARGETS}")
    failed = [name for name, check in result["checks"].items() if not check["passed"]]
    if failed := failed + [name for name in result["not_run"] if name.partition(":")[0] in CHECKS]:
        raise SystemExit(f"These checks did not pass: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
