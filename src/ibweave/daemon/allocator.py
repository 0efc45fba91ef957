"""Tunes glibc's allocator for the SM's large, short-lived arrays."""

import ctypes

M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_THRESHOLD = -3
MMAP_THRESHOLD_BYTES = 2 << 20
TRIM_THRESHOLD_BYTES = 8 << 20


def tune_allocator() -> None:
    """Return freed LFT copies to the kernel.

    By default glibc raises its mmap threshold up to 32 MiB, and the arena of each thread then retains them.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
    mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)  # a fixed mmap threshold would leave it at 128 KiB
