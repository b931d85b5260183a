from anycomm._core.call_log import Call

class CallsDiffer(Exception): ...

class Checker:
    is_barrier: bool
    def flush(self) -> None: ...
    def release(self) -> None: ...

class BackgroundChecker(Checker):
    unsent: list[Call]
    verified: dict[int, int]
    holds_collectives: bool
    holds_messages: bool
    backlogged: bool
    def __init__(
        self, holds: bool, connects_lazily: bool, supervised: bool, blocking: bool
    ) -> None: ...
