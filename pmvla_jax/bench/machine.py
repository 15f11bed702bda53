"""The measured limits of the device that a suite runs on."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Machine:
    platform: str
    name: str
    memory: float  # Bytes that a benchmark may use.
    flops: float  # Per second, in a large matmul of random values.
    bandwidth: float  # Bytes read per second.

    def compute_roofline_seconds(self, flops: float, read_bytes: float) -> float:
        """Returns the minimum time for `flops` of matmuls that read `read_bytes`."""
        return max(flops / self.flops, read_bytes / self.bandwidth)
