"""Process-wide settings that our commands make. Importing the library makes none."""

import os
from pathlib import Path

import jax


def use_compilation_cache() -> None:
    """`JAX_COMPILATION_CACHE_DIR` moves it; on a pod, point that at storage that all hosts share."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "pmvla_jax" / "compiled"))
    # Loading a policy compiles dozens of small executables, which take seconds together.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # cuDNN's attention embeds an address in a sharded program, which would make every lookup miss.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
