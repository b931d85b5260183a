"""One Communicator for NumPy, PyTorch, Paddle and CuPy arrays, over any backend."""

from anycomm._errors import (
    BackendUnavailableError,
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    RemoteError,
)

__version__ = "0.1.0"
