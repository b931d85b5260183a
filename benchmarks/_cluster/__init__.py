"""The parts of cluster.py: `rows` says what is measured, and `programs` is what the ranks run."""
