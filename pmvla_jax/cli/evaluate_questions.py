"""`pmvla eval --benchmark questions`"""

import argparse
from typing import Any

from pmvla_jax.cli.arguments import natural, positive
from pmvla_jax.errors import InputError


def add_options(parser: Any) -> None:
    parser.add_argument("--count", type=positive, default=500, help="questions")
    parser.add_argument("--kinds", nargs="+", default=(), help="by default, all")
    parser.add_argument("--seed", type=natural, default=0)


def run(options: argparse.Namespace) -> None:
    import dataclasses
    import functools
    import importlib.metadata
    import json

    import numpy as np
    from etils import epath

    from pmvla_jax import load_policy, runtime
    from pmvla_jax.data.config import DataConfig
    from pmvla_jax.data.discovery import discover
    from pmvla_jax.data.mixture import Mixture, as_source
    from pmvla_jax.data.sources import SceneSource
    from pmvla_jax.evaluation.questions import answer_all, report
    from pmvla_jax.formats.documents import json_bytes, write_atomically
    from pmvla_jax.questions.scoring import summarise

    if options.data is None:
        raise InputError("Say which scenes to ask about, with --data.")
    config = DataConfig(held_out_every=options.held_out_every)
    sources = [as_source(store, config, 1, options.kinds) for store in discover(options.data)]
    scenes = [s for s in sources if isinstance(s, SceneSource) and s.store.clips >= options.held_out_every]
    if not scenes:
        raise InputError(f"{options.data} holds no scenes to ask about.")
    mixture, rng = Mixture(scenes, [1.0] * len(scenes)), np.random.default_rng(options.seed)
    samples = [mixture.draw(rng, held_out=True) for _ in range(options.count)]
    if any(not 0 <= view < max(sample.view_count for sample in samples) for view in options.block):
        raise InputError(f"--block {options.block}: no scene has such a view.")

    runtime.use_compilation_cache()
    policy = load_policy(options.source, options.dtype)
    longest = max(len(policy.processor.prompter.answer(sample.content.answer)) for sample in samples)  # type: ignore[union-attr]
    answered = list(
        answer_all(
            functools.partial(policy.answer, limit=longest + 16), policy.processor, samples, options.block
        )
    )
    settings = {
        key: getattr(options, key)
        for key in ("source", "dtype", "count", "kinds", "block", "seed", "held_out_every")
    }
    summary = {
        "benchmark": "questions",
        "settings": settings,
        "data": mixture.fingerprints(),
        "versions": {name: importlib.metadata.version(name) for name in ("pmvla_jax", "jax")},
        "kinds": summarise((result.asked.kind, result.score) for result in answered),
    }
    files = {
        "answers.jsonl": "".join(
            json.dumps(dataclasses.asdict(result)) + "\n" for result in answered
        ).encode(),
        "report.md": report(summary["kinds"]).encode(),  # type: ignore[arg-type]
        "summary.json": json_bytes(summary),
    }
    for name, content in files.items():
        write_atomically(epath.Path(options.workdir / name), content)
    print(files["report.md"].decode(), end="")
