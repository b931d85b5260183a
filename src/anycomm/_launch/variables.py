"""Parses the variables that launchers set, with errors that name them."""

import re
from collections.abc import Mapping

from anycomm._errors import CommError

Environ = Mapping[str, str]

PROCESS = "ANYCOMM_PROCESS"
"""Under `anycomm run --restarts`, it numbers the processes: the first ones by their ranks."""


class LaunchError(CommError, ValueError):
    """The launcher's variables are malformed or incomplete."""


def job_name(launcher: str, job_id: str, address: tuple[str, int] | None) -> str:
    """Without an id a job is known by its address. With neither, it has no name."""
    if job_id.strip(":"):
        return f"{launcher}:{job_id}"
    return f"env:{address}" if address else ""


def ranks_and_sizes(
    environ: Environ, rank_name: str, size_name: str, local_name: str, local_size_name: str
) -> tuple[int, int, int | None, int | None]:
    if environ.get(size_name) == "1" and not environ.get(rank_name):
        return 0, 1, 0, 1
    for given, absent in ((rank_name, size_name), (size_name, rank_name)):
        if not environ.get(absent):
            raise LaunchError(
                f"{absent} is not set, but {given} is {environ.get(given, 'needed too')}; "
                f"set both on every rank, or neither to run alone"
            )
    size = _within(environ, size_name, 1, 2**31 - 1)
    rank = _within(environ, rank_name, 0, size - 1, size_name)
    local_rank = local_size = None
    if environ.get(local_size_name):
        local_size = _within(environ, local_size_name, 1, size, size_name)
    if environ.get(local_name, "") not in ("", "-1"):  # trainers write -1 for "not set"
        bound = local_size_name if local_size else size_name
        local_rank = _within(environ, local_name, 0, (local_size or size) - 1, bound)
    return rank, size, local_rank, local_size


def number(environ: Environ, name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise LaunchError(f"{name} must be a whole number, not {environ[name]!r}") from None


def _within(environ: Environ, name: str, low: int, high: int, bound: str = "") -> int:
    value = number(environ, name)
    if not low <= value <= high:
        reason = f", as {bound} is {environ[bound]}" if bound else ""
        raise LaunchError(f"{name} is {value}, but must be from {low} to {high}{reason}")
    return value


def joined(environ: Environ, *names: str) -> str:
    return ":".join(environ.get(name, "") for name in names)


def given_address(environ: Environ, default_port: int | None = None) -> tuple[str, int] | None:
    if text := environ.get("ANYCOMM_ADDR"):
        return endpoint_in("ANYCOMM_ADDR", text)
    host = environ.get("MASTER_ADDR", "").strip().strip("[]")
    port = default_port
    if host and environ.get("MASTER_PORT"):
        port = _within(environ, "MASTER_PORT", 1, 65535)
    return (host, port) if host and port else None


def required_address(environ: Environ, size_name: str, size: int) -> tuple[str, int] | None:
    address = given_address(environ)
    if address is None and size > 1:
        absent = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not environ.get(name)]
        raise LaunchError(
            f"{size_name} is {size}, but nothing says where the ranks meet: set "
            f"{' and '.join(absent) or 'MASTER_ADDR'}, or ANYCOMM_ADDR=host:port, to rank 0's on "
            f"every rank, or start the job with `anycomm run -n {size}`"
        )
    return address


def endpoint_in(name: str, text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:/\s]+)):(\d{1,5})", text.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise LaunchError(f"{name} must be host:port, such as node1:29400, not {text!r}")
    return match[1] or match[2], int(match[3])
