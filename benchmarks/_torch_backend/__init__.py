"""What torch_backend.py times. Only its ranks import the modules."""
