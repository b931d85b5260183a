"""The inside of the pytest plugin."""
