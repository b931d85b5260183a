"""Collectives built on a backend's `post`, for whatever its library lacks or gets wrong."""
