"""The options of one run."""

from typing import NamedTuple

_MOST_PATIENCE = 10.0
_LEAST_SILENCE = 5.0


class Settings(NamedTuple):
    backends: list[str]
    """Those that this rank may use, the preferred first."""
    device: str | None
    timeout: float
    """Seconds for the ranks to arrive, and again for their library to load."""
    all_pairs: bool

    @property
    def patience(self) -> float:
        """The seconds after which a call in a test has failed."""
        return min(self.timeout, _MOST_PATIENCE)

    @property
    def silence(self) -> float:
        """The seconds after which a silent host is hung. TCP notices a cut link before that."""
        return max(self.patience, _LEAST_SILENCE)
