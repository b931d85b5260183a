"""Shows this rank's last calls."""

import contextlib
import os
from typing import TYPE_CHECKING

from anycomm._core import call_log

if TYPE_CHECKING:
    from anycomm._runtime.monitor import Job

SHOWN_CALLS = 16


def say(text: str) -> None:
    """Write to standard error in one piece, past Python's buffer and its lock."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


def lines(job: "Job", most: int) -> list[str]:
    groups = {group.id: group for group in list(job.groups.values())}
    unfinished = {id(call) for group in groups.values() for call in group.unfinished_calls()}
    return [
        f"  {groups[call.group].describe(call)}{'  <- unfinished' * (id(call) in unfinished)}"
        for call in call_log.recent()
        if call.group in groups
    ][-most:]


def attach(job: "Job", error: BaseException) -> None:
    """Have the calls printed with the error, if nothing catches it."""
    head = f"rank {job.rank}'s last calls:"
    if not any(note.startswith(head) for note in getattr(error, "__notes__", ())):
        error.add_note("\n".join([head, *lines(job, SHOWN_CALLS)]))


def write(job: "Job", why: str) -> None:
    """To a file in the folder that ANYCOMM_DUMP names, else to standard error."""
    head = f"anycomm: rank {job.rank}'s last calls, {why}"
    folder = os.environ.get("ANYCOMM_DUMP", "stderr")
    if folder != "stderr":
        try:
            os.makedirs(folder, exist_ok=True)
            path = os.path.join(folder, f"rank{job.rank}-pid{os.getpid()}.txt")
            with open(path, "a", errors="replace") as file:
                print(head, *lines(job, 1024), sep="\n", file=file)
            return
        except OSError as error:
            head += f" (ANYCOMM_DUMP can't be written: {error})"
    say("\n".join([head, *lines(job, SHOWN_CALLS)]))
