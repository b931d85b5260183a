"""For torchrun: trains on each backend in turn, and saves the weights in the folder given."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import anycomm_torch


def train(hook=None, **options):
    torch.manual_seed(dist.get_rank())  # DDP must make the ranks' weights equal
    layers = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.0005, **options)
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with model.join():
        for _ in range(6 + dist.get_rank()):
            x = torch.randn(16, 8)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


anycomm_torch.register()
for attempt, backend in enumerate(["anycomm", "gloo", "anycomm"]):
    time.sleep(0.2 * dist.get_node_local_rank())  # so that rank 0 finds any keys left in the store
    dist.init_process_group(backend)
    assert dist.get_backend() == backend
    weights = [train(), train(find_unused_parameters=True), train(allreduce_hook)]
    np.save(Path(sys.argv[1]) / f"{attempt}-{dist.get_rank()}.npy", weights)
    dist.destroy_process_group()
