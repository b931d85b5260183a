"""The parts of benchmarks/containers.py."""
