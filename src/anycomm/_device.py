"""Where memory lives."""

import re
from typing import final


@final
class Device(str):
    """`"cpu"` or `"kind:N"`: a string, with its two parts as attributes."""

    __slots__ = ()

    def __new__(cls, text: str) -> "Device":
        if not re.fullmatch(r"cpu|(?!cpu:)[a-z][a-z0-9_]*:\d+", text):
            raise ValueError(f"a device is 'cpu' or 'kind:N', such as 'cuda:0'; got {text!r}")
        return super().__new__(cls, text)

    @property
    def kind(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int:  # type: ignore[override]
        return int(self.partition(":")[2] or 0)


CPU = Device("cpu")
