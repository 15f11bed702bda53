"""Twelve clients against `pmvla serve`, with bad requests and dropped connections mixed in.

    python -m benchmarks.serving_soak [--seconds 600]

Every reply has to be the answer that the same request got alone, or the error that it should get.
"""

import argparse
import collections
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.golden import load_cases
from tests.serving.clients import AuthorsClient, encode, examples_of
from tests.serving.test_server import BAD
from tests.support import PMVLA, TINY

CLIENTS = 12


def drive(
    url: str, seed: int, until: float, requests: list[dict], answers: list[np.ndarray]
) -> collections.Counter[str]:
    rng, counts, client = random.Random(seed), collections.Counter[str](), AuthorsClient(url)
    while time.monotonic() < until:
        index, roll = rng.randrange(len(requests)), rng.random()
        if roll < 0.05:
            client.socket.send(encode(requests[index]))
            client.socket.close_socket()
            client, outcome = AuthorsClient(url), "dropped"
        elif roll < 0.25:
            build, message = rng.choice(BAD)
            try:
                client.send(build(requests[0]["examples"][0]))
                outcome = "WRONG: accepted"
            except RuntimeError as error:
                outcome = "refused" if re.search(message, str(error)) else f"WRONG: {error}"
        else:
            gap = np.abs(client.send(requests[index])["data"]["actions"] - answers[index]).max()
            outcome = "right" if gap < 1e-3 else "WRONG: actions"
        counts[outcome] += 1
        time.sleep(rng.uniform(0, 2))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    cases = [load_cases()[name] for name in ("single", "padded")]
    requests = [{"examples": examples_of(case), "noise_seed": seed} for case in cases for seed in range(3)]
    command = [*PMVLA, "serve", TINY, "--port", "0", "--dtype", "float32", "--instruction-tokens", "64"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        try:
            url = "ws://" + next(line for line in server.stderr if "listening on" in line).split()[-1]
            answers = [AuthorsClient(url).send(request)["data"]["actions"] for request in requests]
            until = time.monotonic() + seconds
            futures = [pool.submit(drive, url, seed, until, requests, answers) for seed in range(CLIENTS)]
            for fifth in range(1, 6):
                time.sleep(seconds / 5)
                resident = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
                print(
                    f"{fifth * seconds / 5:.0f} s: the server holds {int(resident) / 1024:.0f} MB", flush=True
                )
            counts = sum((future.result() for future in futures), collections.Counter())
        finally:
            server.terminate()
    print(dict(counts))
    raise SystemExit(any(outcome.startswith("WRONG") for outcome in counts))


if __name__ == "__main__":
    main()
