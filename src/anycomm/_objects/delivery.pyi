from typing import Any, final

@final
class Delivery:
    def open(self) -> Any: ...
