"""Tunes glibc's allocator. The change is process-wide, so only labrig's own processes apply it, never the API."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
TRIM_THRESHOLD_BYTES = 1 << 30


def retain_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel; the page faults cost VGG-16 about 25%."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
