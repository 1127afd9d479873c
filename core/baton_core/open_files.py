"""The limit on open files. Each connection takes one, and a shell's default allows only 256 or 1,024."""

import contextlib
import resource


def allow_open_files(count: int) -> None:
    """Raises this process's limit to `count`, or as near as the system allows. It never lowers it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling of its own, below its hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
