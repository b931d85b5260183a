"""Where memory lives."""

import re
from typing import final


@final
class Device(str):
    """`"cpu"` or `"kind:N"`: a string, with its two parts as attributes."""

    __slots__ = ("index", "kind")  # not properties: adapters read them in every call
    kind: str
    index: int  # type: ignore[assignment]

    def __new__(cls, text: str) -> "Device":
        if not re.fullmatch(r"cpu|(?!cpu:)[a-z][a-z0-9_]*:\d+", text):
            raise ValueError(f"a device is 'cpu' or 'kind:N', such as 'cuda:0'; got {text!r}")
        device = super().__new__(cls, text)
        device.kind, _, index = str(text).partition(":")
        device.index = int(index or 0)
        return device

    def __reduce__(self) -> tuple[type["Device"], tuple[str]]:
        return Device, (str(self),)


CPU = Device("cpu")
