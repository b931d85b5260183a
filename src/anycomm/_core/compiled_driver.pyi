from typing import final

from anycomm._core.arrivals import Arrivals
from anycomm._core.drivers import Driver
from anycomm.plugin import Backend

@final
class CompiledDriver(Driver):
    @staticmethod
    def can_drive(backend: Backend) -> bool: ...
    def __init__(self, backend: Backend, checks: bool) -> None: ...

@final
class ChannelArrivals(Arrivals):
    def __init__(self, driver: CompiledDriver) -> None: ...
