from typing import final

from anycomm._core.arrivals import Arrivals
from anycomm._core.checker import Checker
from anycomm._core.drivers import Driver
from anycomm._core.frames import Link
from anycomm._core.health import Health
from anycomm._core.opening import Opening

@final
class FramingDriver(Driver):
    def __init__(self, link: Link, opening: Opening) -> None: ...

@final
class InBandChecker(Checker): ...

@final
class WireArrivals(Arrivals):
    @staticmethod
    def can_watch(driver: Driver) -> bool: ...
    def __init__(self, driver: Driver, health: Health) -> None: ...
