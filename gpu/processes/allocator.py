"""glibc hands every large block back to the kernel, which must clear it again, page by page, for the next tensor."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

ONE_HEAP = {"GLIBC_TUNABLES": "glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"}
"""glibc reads this as a process starts. Ray calls a worker in a thread, whose own heap holds no block over 64 MB."""


def keep_freed_memory() -> None:
    """Makes this process reuse its memory, as torch does on a GPU."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
