from typing import final

from anycomm._core.drivers import Driver

@final
class Link:
    def __init__(self, driver: Driver, room: int, wire_room: int) -> None: ...
