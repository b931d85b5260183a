def create(label: bytes) -> int:
    """The descriptor of an empty file. The label shows in /proc. Raises OSError."""
