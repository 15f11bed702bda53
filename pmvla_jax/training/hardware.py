"""Accelerators, by their makers' published figures."""

import dataclasses
import os

GIB = 2**30
GPUS_A_HOST = 8
USABLE_MEMORY = 0.92  # The share that `pmvla train` gives JAX. Drivers and collectives need the rest.


@dataclasses.dataclass(frozen=True)
class Hardware:
    name: str
    platform: str
    kinds: tuple[str, ...]  # Parts of JAX's `device_kind`.
    flops: float  # Dense bfloat16, a second.
    memory: float  # Bytes.
    bandwidth: float  # Of that memory, bytes a second.
    link: float  # To its neighbours, one way, bytes a second.


HARDWARE = {
    hardware.name: hardware
    for hardware in (
        Hardware("h100", "gpu", ("H100",), 989e12, 79.1 * GIB, 3.35e12, 450e9),
        Hardware("h200", "gpu", ("H200",), 989e12, 139.7 * GIB, 4.8e12, 450e9),
        Hardware("b200", "gpu", ("B200",), 2250e12, 178.3 * GIB, 8e12, 900e9),
        Hardware("rtx4090", "gpu", ("RTX 4090",), 165e12, 23.5 * GIB, 1008e9, 32e9),
        Hardware("v5e", "tpu", ("TPU v5 lite", "TPU v5e"), 197e12, 15.75 * GIB, 819e9, 200e9),
        Hardware("v5p", "tpu", ("TPU v5",), 459e12, 95 * GIB, 2765e9, 600e9),
        Hardware("v6e", "tpu", ("TPU v6",), 918e12, 31.25 * GIB, 1640e9, 400e9),
    )
}


def claim_accelerator_memory() -> None:
    """Before JAX starts."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both of this setting's names at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_MEMORY))


def hardware_of(device_kind: str) -> Hardware | None:
    return next(
        (entry for entry in HARDWARE.values() if any(kind in device_kind for kind in entry.kinds)), None
    )
