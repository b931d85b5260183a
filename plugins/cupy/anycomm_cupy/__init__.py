"""The cupy plugin."""
