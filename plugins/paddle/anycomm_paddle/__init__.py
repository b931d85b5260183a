"""The paddle plugin."""
