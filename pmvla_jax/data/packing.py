"""Fitting examples into a fixed number of rows, under three budgets at once."""

import numpy as np
from jaxtyping import Int

Needs = Int[np.ndarray, "n 3"]  # Tokens, images and action slots.


def pack(needs: Needs, limits: Int[np.ndarray, "3"], rows: int) -> list[list[int]]:
    """Packs the longest run of examples, from the first, that it can fit. Each must fit a row alone.

    Picking examples to fill the gaps would favour short ones; cutting the run at its end favours none.
    """
    count = int((np.cumsum(needs, axis=0) <= rows * limits).all(axis=1).sum())
    homes = _balance(needs[:count], limits, rows)
    while not _repair(needs[: len(homes)], limits, homes, rows):
        homes = homes[:-1] if len(homes) > rows else np.arange(len(homes))
    return [np.flatnonzero(homes == row).tolist() for row in range(rows)]


def _balance(needs: Needs, limits: Int[np.ndarray, "3"], rows: int) -> Int[np.ndarray, "n"]:
    """The longest first, each to the row that is least full."""
    sizes = needs / np.maximum(limits, 1)
    homes, loads = np.zeros(len(needs), int), np.zeros((rows, 3))
    for index in np.argsort(-needs[:, 0], kind="stable"):
        homes[index] = np.argmin(loads @ sizes[index])
        loads[homes[index]] += sizes[index]
    return homes


def _repair(needs: Needs, limits: Int[np.ndarray, "3"], homes: Int[np.ndarray, "n"], rows: int) -> bool:
    """Moves and swaps examples, in `homes`, while that lessens the overflow. Says whether none is left."""
    # Whole numbers, so that every host makes the same choices.
    prices = np.maximum(limits[0] // np.maximum(limits, 1), 1)

    def overflow(loads: np.ndarray) -> np.ndarray:
        return np.maximum(loads - limits, 0) @ prices

    # A move is a swap with an empty example, of which each row has one.
    partners = np.concatenate([needs, np.zeros((rows, 3), int)])
    while True:
        loads = np.zeros((rows, 3), int)
        np.add.at(loads, homes, needs)
        excess = overflow(loads)
        if not excess.any():
            return True
        movers, places = np.flatnonzero(excess[homes]), np.concatenate([homes, np.arange(rows)])
        change, origins = partners - needs[movers, None], homes[movers, None]
        gain = (
            excess[origins]
            + excess[places]
            - overflow(loads[origins] + change)
            - overflow(loads[places] - change)
        )
        mover, partner = np.unravel_index(np.argmax(gain), gain.shape)
        if gain[mover, partner] <= 0:
            return False
        if partner < len(homes):
            homes[partner] = origins[mover, 0]
        homes[movers[mover]] = places[partner]
