"""The cases, by subject. A function's docstring is its rule in docs/conformance.md."""
