from typing import final

from anycomm._core.request import Request

@final
class Messages(Request): ...
