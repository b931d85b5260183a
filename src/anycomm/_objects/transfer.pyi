from typing import final

from anycomm._core.request import Executor

@final
class ObjectCalls:
    def __init__(self, executor: Executor) -> None: ...
