"""`pmvla serve`"""

import argparse
import os
from typing import Any

from pmvla_jax.allocator import reuse_freed_memory
from pmvla_jax.cli.arguments import add_model, natural, positive


def add_to(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve a policy to the authors' clients, openpi's and ours")
    add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="any other address needs a key in PMVLA_API_KEY")
    parser.add_argument("--port", type=natural, default=10093)
    parser.add_argument("--embodiment", help="which robot, if the model drives several")
    parser.add_argument("--rgb-only", action="store_true", help="accept requests without any geometry")
    parser.add_argument("--seed", type=natural, default=0, help="of the noise for requests without a seed")
    parser.add_argument(
        "--batch-sizes", nargs="+", type=positive, default=(1, 4, 12), help="each is compiled at start"
    )
    parser.add_argument("--instruction-tokens", nargs="+", type=positive, default=(24, 128), help="likewise")
    parser.add_argument(
        "--rotary", choices=("exact", "bfloat16"), help="by default bfloat16 for the paper's robots"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from pmvla_jax.serving.client import KEY_VARIABLE
    from pmvla_jax.serving.server import Settings

    names = ("host", "port", "embodiment", "rgb_only", "seed", "batch_sizes", "instruction_tokens")
    settings = Settings(key=os.environ.get(KEY_VARIABLE), **{name: getattr(options, name) for name in names})
    reuse_freed_memory()
    make_server(options.source, options.dtype, options.rotary, settings).serve_forever()


def make_server(source: str, dtype: str, rotary: str | None, settings: Any) -> Any:
    import jax

    from pmvla_jax import runtime
    from pmvla_jax.checkpoints.sources import open_checkpoint
    from pmvla_jax.formats.release import data_mix
    from pmvla_jax.policies.jax_policy import Policy
    from pmvla_jax.serving.server import Server

    runtime.use_compilation_cache()
    checkpoint = open_checkpoint(source)
    checkpoint.spec.embodiment(settings.embodiment)  # Before minutes of loading.
    rotary = rotary or ("bfloat16" if data_mix(checkpoint.spec) else "exact")
    policy = Policy.load(checkpoint, dtype, rope_dtype="bfloat16" if rotary == "bfloat16" else "float32")
    about = {"checkpoint": policy.fingerprint(), "dtype": dtype, "rotary": rotary, "jax": jax.__version__}
    return Server(policy, settings, about)
