from typing import final

from anycomm._core.checker import Checker
from anycomm._core.drivers import Driver
from anycomm._core.frames import Link
from anycomm._core.opening import Opening

@final
class FramingDriver(Driver):
    def __init__(self, link: Link, opening: Opening) -> None: ...

@final
class InBandChecker(Checker): ...
