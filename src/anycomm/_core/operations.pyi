from typing import final

@final
class Operation:
    name: str
