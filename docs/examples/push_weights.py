"""A trainer pushes its state dict to inference servers that were started apart from it.

Run each line in a terminal of its own, in any order:

    python push_weights.py trainer 127.0.0.1:29400 --servers 2
    python push_weights.py server 127.0.0.1:29400
    python push_weights.py server 127.0.0.1:29400

Between hosts, give the trainer's address, `--backend torch-gloo`, and one ANYCOMM_TOKEN to all.
The servers have no rank of their own: they join as newcomers, and so can be added or replaced.
"""

import argparse

import torch

import anycomm

VERSIONS = 3


def new_model():
    layers = torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 1)
    return torch.nn.Sequential(*layers)


def answer(model):
    with torch.no_grad():
        return f"{model.eval()(torch.ones(1, 8)).item():.6f}"


def trainer(address, servers, backend):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    comm = anycomm.connect(address, rank=0, size=1, backend=backend)
    for version in range(1, VERSIONS + 1):
        for _ in range(20):
            inputs = torch.randn(16, 8)
            optimizer.zero_grad()
            (model.train()(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
        while True:
            comm = comm.rebuild(min_size=1 + servers)  # drops dead servers, and admits new ones
            try:
                comm.broadcast({"version": version, "state": model.state_dict()})
                comm.barrier()  # every server has it
                break
            except anycomm.PeerLostError as error:
                print(error, flush=True)
        print(f"version {version} answers {answer(model)}", flush=True)
    comm.close()


def server(address):
    model, spare, version = new_model(), new_model(), 0
    comm = anycomm.connect(address)  # it returns once the trainer's `rebuild` has admitted it
    while True:
        try:
            # A failed call may leave its arrays half written, so they are not the serving model's.
            got = comm.broadcast({"version": 0, "state": spare.state_dict()})
            comm.barrier()
            model, spare, version = spare, model, got["version"]
            print(f"version {version} answers {answer(model)}", flush=True)
        except anycomm.PeerLostError as error:
            print(error, flush=True)
        if version == VERSIONS:
            return comm.close()
        comm = comm.rebuild()
        if comm.previous_ranks[0] != 0:
            raise SystemExit("the trainer is lost")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["trainer", "server"])
    parser.add_argument("address")
    parser.add_argument("--servers", type=int, default=1, help="how many the trainer waits for")
    parser.add_argument("--backend", help="the trainer's choice; servers take it from the group")
    options = parser.parse_args()
    if options.role == "trainer":
        trainer(options.address, options.servers, options.backend)
    else:
        server(options.address)
