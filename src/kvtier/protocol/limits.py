"""The limits that `ulimit` puts on this process."""

import errno
import resource

# With the unit that bash shows each in.
_FLAGS = {
    "-v": (resource.RLIMIT_AS, 1024),
    "-d": (resource.RLIMIT_DATA, 1024),
    "-f": (resource.RLIMIT_FSIZE, 1024),
    "-s": (resource.RLIMIT_STACK, 1024),
    "-n": (resource.RLIMIT_NOFILE, 1),
    "-u": (resource.RLIMIT_NPROC, 1),
}


def ulimit(flag: str) -> int | None:
    """In bytes, or as a count. None if it is unlimited."""
    soft, _ = resource.getrlimit(_FLAGS[flag][0])
    return None if soft == resource.RLIM_INFINITY else soft


def describe_limits(*flags: str) -> str:
    """Such as `ulimit -v 500000 -n 1024`, for a message. With no flags, it gives all."""
    words = ["ulimit"]
    for flag in flags or _FLAGS:
        limit = ulimit(flag)
        words += [flag, "unlimited" if limit is None else str(limit // _FLAGS[flag][1])]
    return " ".join(words)


def shortage(error: Exception) -> str | None:
    """A message with the limits, if the error comes of running into one."""
    if isinstance(error, MemoryError):
        cause = "Out of memory"
    elif isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EMFILE, errno.EFBIG):
        cause = str(error.strerror)
    elif isinstance(error, RuntimeError) and "start new thread" in str(error):
        cause = "Cannot start a thread"
    elif isinstance(error, ImportError) and "failed to map segment" in str(error):
        cause = "No room to load a library"
    else:
        return None
    return f"{cause}, under {describe_limits()}. Raise these limits, or those of the cgroup."
