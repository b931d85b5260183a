"""The compiled hot path: array addresses, the call recorder and the common calls."""
