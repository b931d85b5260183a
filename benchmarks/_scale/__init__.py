"""The simulated job behind scale.py."""
