"""The shm plugin."""
