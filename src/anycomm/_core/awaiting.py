"""`await work`: the progress thread advances the request, and then wakes the task's loop."""

import contextlib
from typing import TYPE_CHECKING, Any

from anycomm._core.progress import call_when, cancel_call
from anycomm._core.work import Work

if TYPE_CHECKING:
    from anycomm._core.request import Request


async def completion(work: Work[Any], request: "Request") -> Any:
    """The task only watches the request, so cancelling it cuts nothing short."""
    import asyncio  # slow to import, and loaded already

    loop = asyncio.get_running_loop()
    settled = asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(settled.set)

    request.start_watching()
    try:
        if request.is_settled():
            await asyncio.sleep(0)  # or a task whose works are all ready would starve the others
        else:
            call_when(request.is_settled, wake)
            await settled.wait()
    finally:
        cancel_call(wake)
        request.stop_watching()
    return work.wait()
