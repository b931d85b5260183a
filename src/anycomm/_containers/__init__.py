"""Nested mappings, lists and tuples of arrays, as one call."""
