from anycomm._core.request import Executor, Request

def prepare(
    executor: Executor,
    items: list[tuple[object, object, object, int]],
    blocking: bool,
    listed: bool,
) -> Request: ...
