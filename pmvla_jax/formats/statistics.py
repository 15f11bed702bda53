"""Dataset statistics, in the layout of the authors' `dataset_statistics.json`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Summary:
    """One number a dimension, over all frames. `std` is the population's."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    max: tuple[float, ...]
    min: tuple[float, ...]
    q01: tuple[float, ...]
    q99: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Statistics:
    action: Summary
    state: Summary
    num_transitions: int = 0
    num_trajectories: int = 0
