from typing import Any, final

from anycomm._containers.structure import Structure

@final
class Tree:
    root: Any
    name: object
    structure: Structure
    leaves: list[Any]
    def __init__(self, root: object, name: object) -> None: ...
    def rebuild(self, values: list[Any]) -> Any: ...
