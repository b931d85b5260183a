"""Train a two-stage pipeline, the first stage in PyTorch and the second in Paddle, with 1F1B.

    anycomm run -n 2 docs/examples/pipeline_1f1b.py

Each rank imports only its own framework. Rank 0 then checks the losses and the gradients against
the whole model in one process.
"""

import numpy as np

import anycomm
from anycomm.pipeline import Stage, one_forward_one_backward

MICROBATCHES = 6
random = np.random.default_rng(0)
INPUTS = random.standard_normal((MICROBATCHES, 4, 8), "float32")
TARGETS = random.standard_normal((MICROBATCHES, 4, 2), "float32")
WEIGHTS = [random.standard_normal(shape, "float32") / 4 for shape in [(8, 16), (16, 2)]]


def torch_stage(comm):
    import torch

    weight = torch.tensor(WEIGHTS[0], requires_grad=True)

    def forward(microbatch, x):
        return torch.tanh(torch.tensor(INPUTS[microbatch]) @ weight)

    def backward(microbatch, x, y, dy):
        y.backward(dy)

    with Stage(comm, arrays="torch") as stage:
        one_forward_one_backward(stage, MICROBATCHES, forward, backward)
    return {"gradient": weight.grad}


def paddle_stage(comm):
    import paddle

    weight = paddle.to_tensor(WEIGHTS[1], stop_gradient=False)

    def forward(microbatch, x):
        return ((x @ weight - paddle.to_tensor(TARGETS[microbatch])) ** 2).mean()

    def backward(microbatch, x, loss, dy):
        loss.backward()
        return x.grad

    with Stage(comm, arrays="paddle") as stage:
        losses = one_forward_one_backward(stage, MICROBATCHES, forward, backward)
    return {"gradient": weight.grad, "losses": [loss.item() for loss in losses]}


def single_process():
    import torch

    first, second = (torch.tensor(weight, requires_grad=True) for weight in WEIGHTS)
    outputs = torch.tanh(torch.tensor(INPUTS) @ first) @ second
    losses = ((outputs - torch.tensor(TARGETS)) ** 2).mean((1, 2))
    losses.sum().backward()
    return losses.detach().numpy(), first.grad.numpy(), second.grad.numpy()


with anycomm.init(device="cpu") as comm:
    if comm.size != 2:
        raise SystemExit(f"this example needs 2 ranks: anycomm run -n 2 {__file__}")
    result = paddle_stage(comm) if comm.rank else torch_stage(comm)
    results = comm.gather_object(result, arrays="numpy")

if results:
    pipelined = results[1]["losses"], results[0]["gradient"], results[1]["gradient"]
    for ours, expected in zip(pipelined, single_process(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-6)
    print("losses:", *(f"{loss:.4f}" for loss in pipelined[0]))
    print("losses and gradients match a single process")
