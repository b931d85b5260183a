from anycomm._core.request import Executor, Request

def prepare(
    executor: Executor,
    op: object,
    x: object,
    out: object,
    reduction: object,
    root: object,
    blocking: bool,
) -> Request: ...
