"""The control plane: how the ranks of a job find each other, and the hub that watches them."""
