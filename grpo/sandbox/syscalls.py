"""The system calls that a sandboxed program is refused, as a seccomp filter."""

import ctypes
import errno
import functools
import tempfile

_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_MASKED_EQUAL, _CLONE_THREAD = 7, 0x10000
_REFUSED = (
    # With one process, the limits of that process hold for the whole program. `prctl` could make it outlive the run.
    *("fork", "vfork", "unshare", "setns", "prctl"),
    # A network namespace does not cover every family, such as a virtual machine's sockets to its host.
    "socket",
    # These take memory or disk space that no limit counts.
    *("memfd_create", "memfd_secret", "shmget", "msgget", "semget", "mq_open", "fallocate"),
    # No program needs these, and many attacks on the kernel do.
    *("io_uring_setup", "bpf", "perf_event_open", "userfaultfd", "ptrace", "keyctl", "add_key", "request_key"),
)


class _Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("kind", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


@functools.cache
def seccomp_filter() -> bytes:
    """Raises `OSError` without libseccomp."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))

    def refuse(name: str, error: int, *conditions: _Comparison) -> None:
        number, listed = library.seccomp_syscall_resolve_name(name.encode()), (_Comparison * 1)(*conditions)
        # An older library does not know the newest calls.
        if number != -1 and library.seccomp_rule_add_array(
            context, _FAIL_WITH | error, number, len(conditions), listed
        ):
            raise OSError(f"libseccomp cannot filter {name}")

    for name in _REFUSED:
        refuse(name, errno.EPERM)
    refuse("clone", errno.EPERM, _Comparison(0, _MASKED_EQUAL, _CLONE_THREAD, 0))
    refuse("clone3", errno.ENOSYS)  # Its flags cannot be read here. The C library then falls back on `clone`.
    with tempfile.TemporaryFile() as file:
        if library.seccomp_export_bpf(context, file.fileno()):
            raise OSError("libseccomp cannot write its filter")
        file.seek(0)
        return file.read()
