"""The header that tells a receiver the specs of what follows, on a link that declares none."""

import pickle

from anycomm._errors import is_interruption
from anycomm.pipeline._spec import Specs

MOST_BYTES = 64 << 10  # so that one which its peer has yet to read fits a socket's buffers


def header_of(specs: Specs) -> bytes:
    try:
        header = pickle.dumps(specs, 5)
    except Exception as error:
        if is_interruption(error):
            raise
        raise TypeError(
            f"x has a container whose type can't reach another stage ({error}); "
            "define the type at the top of a module, or use a dict"
        ) from None
    if len(header) > MOST_BYTES:
        raise ValueError(
            f"x's keys and shapes take {len(header)} bytes, and a pipeline's header holds "
            f"{MOST_BYTES}; send it in parts, or declare the link"
        )
    return header


class Headers:
    """One flow's. A header that repeats the one before it on its link travels as no bytes."""

    def __init__(self) -> None:
        self._sent: dict[int, bytes] = {}
        self._received: dict[int, Specs] = {}

    def encode(self, header: bytes, dst: int) -> bytes:
        repeats, self._sent[dst] = self._sent.get(dst) == header, header
        return b"" if repeats else header

    def decode(self, data: bytes, src: int) -> Specs:
        if data:
            self._received[src] = pickle.loads(data)
        return self._received[src]
