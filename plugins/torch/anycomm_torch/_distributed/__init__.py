"""anycomm as a backend of torch.distributed."""
