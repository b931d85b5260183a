"""Says when this process is out of file descriptors, which libraries report badly or not at all."""

import errno
import os
import resource

SPARE = 8
"""What a channel may need to start, besides its connections."""


def shortage(needed: int = SPARE) -> OSError | None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/proc/self/fd")) - 1
    except OSError as error:
        used = limit if error.errno == errno.EMFILE else 0
    if limit - used >= needed:
        return None
    return OSError(
        errno.EMFILE,
        f"too many open files: {used} of {limit} descriptors are in use; close communicators that "
        "are no longer needed, or raise `ulimit -n`",
    )
