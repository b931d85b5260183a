"""The parts of benchmarks/elastic.py."""
