"""Reads the environment variables of ``torchrun`` without importing torch."""

import os


def get_rank_and_world_size() -> tuple[int, int]:
    """Returns ``(rank, world_size)``, which is ``(0, 1)`` outside ``torchrun``."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
