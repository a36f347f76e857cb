"""Counter-based random numbers. Each depends only on its position, so any rank or device can make any part of them."""

import hashlib

import torch

# SplitMix64's multipliers, as signed integers.
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def _scrambled(bits: torch.Tensor) -> torch.Tensor:
    for multiplier in _MULTIPLIERS:
        bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * multiplier
    return bits


def integers(stream: str, rows: torch.Tensor, columns: int | torch.Tensor) -> torch.Tensor:
    """Return a matrix of random 47-bit integers, each decided by the stream's name and its row and column numbers.

    `columns` is the columns' numbers, or how many there are.
    """
    if isinstance(columns, int):
        columns = torch.arange(columns, device=rows.device)
    key = int.from_bytes(hashlib.sha256(stream.encode()).digest()[:7])
    return (_scrambled(_scrambled(rows * _GOLDEN + key)[:, None] + columns * _GOLDEN) >> 17) & (2**47 - 1)


def uniform(stream: str, rows: torch.Tensor, columns: int | torch.Tensor) -> torch.Tensor:
    """Return a matrix of random floats in [0, 1), with the same arguments as `integers`."""
    return (integers(stream, rows, columns) >> 23).float() / 2**24
