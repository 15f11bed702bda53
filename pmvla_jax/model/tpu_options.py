"""XLA's compiler options for training on TPUs: those of MaxText's dense models, by TPU generation."""

import os
import re

# Values are strings, as in flags, which is how MaxText passes them to the compiler.
_ASYNC_ALL_GATHER = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
# Interleaves an all-gather's steps with a matmul. Recent libtpu releases reject it on every TPU but v5e.
_COLLECTIVE_FUSION = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
_NO_COLLECTIVE_FUSION = {"xla_tpu_enable_async_collective_fusion": "false"}
# Overlaps one layer's gradient all-reduce between slices with the next layer's backward pass.
_DATA_PARALLEL_OVERLAP = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
# One op may use 96 of v6e's 128 MiB of VMEM, and the rest is for prefetching. v5p and TPU7x have only 64 MiB.
_V6E_VMEM_LIMIT = {"xla_tpu_scoped_vmem_limit_kib": "98304"}

# The keys are regular expressions for JAX's `device_kind`.
_OPTIONS_BY_DEVICE_KIND = {
    "TPU v4": {"xla_enable_async_all_gather": "true"},
    "TPU v5(e| lite)": _ASYNC_ALL_GATHER | _COLLECTIVE_FUSION | _DATA_PARALLEL_OVERLAP,
    "TPU v5p?": _ASYNC_ALL_GATHER | _NO_COLLECTIVE_FUSION | _DATA_PARALLEL_OVERLAP,
    "TPU v6(e| lite)": _ASYNC_ALL_GATHER | _NO_COLLECTIVE_FUSION | _DATA_PARALLEL_OVERLAP | _V6E_VMEM_LIMIT,
    # By default its SparseCores run the collectives within a slice.
    "TPU7x?": _DATA_PARALLEL_OVERLAP,
}


def get_tpu_options(device_kind: str) -> dict[str, str]:
    """Returns `jax.jit`'s `compiler_options` for training on `device_kind`, or none for an unknown device.

    A compiler option overrides the flag of the same name, so those set in `LIBTPU_INIT_ARGS` or `XLA_FLAGS`
    are omitted.
    """
    flags = " ".join(os.environ.get(variable, "") for variable in ("LIBTPU_INIT_ARGS", "XLA_FLAGS"))
    # `--noNAME` sets the boolean NAME to false.
    user_flag_names = set(re.findall(r"(?<!\S)--?(?:no)?(xla_\w+)", flags))
    for pattern, options in _OPTIONS_BY_DEVICE_KIND.items():
        if re.fullmatch(pattern, device_kind):
            return {name: value for name, value in options.items() if name not in user_flag_names}
    return {}
