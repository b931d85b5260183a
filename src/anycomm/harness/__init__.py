"""Conformance checks, benchmarks and reports, for any backend."""
