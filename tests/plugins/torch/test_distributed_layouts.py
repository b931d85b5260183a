"""Tensors of any layout, as the flat arrays that the torch backend gives the communicator."""

import random

import ranks


def mistakes():
    import torch

    from anycomm_torch._distributed.tensors import copy_back, source, target

    chance, wrong = random.Random(0), []
    for _ in range(600):
        dtype = chance.choice([torch.uint8, torch.half, torch.float, torch.long, torch.cdouble])
        shape = [chance.choice([1, 2, 3, 33, 70]) for _ in range(chance.randint(0, 3))]
        shape += [chance.choice([0, 1, 2, 3, 3, 3, 5])]
        whole = torch.randint(100, shape).to(dtype)
        cut = tuple(slice(chance.choice([0, 0, 1]), None, chance.choice([1, 1, 2])) for _ in shape)
        order = chance.sample(range(len(shape)), len(shape))
        x, expected = whole[cut].permute(order), whole.clone()
        values = x.flatten().tolist()
        expected[cut] += 1
        copies = []
        read, place = source(x).tolist(), target(x, copies, True)
        place += 1
        copy_back(copies)
        if read != values or not torch.equal(whole, expected):
            wrong.append((dtype, x.shape, x.stride()))
    return wrong


def large_mistakes():
    import torch

    from anycomm_torch._distributed.tensors import copy_back, target

    wrong = []
    for dtype in (torch.bfloat16, torch.float, torch.long, torch.cdouble):
        for shape in ((16, 70_001), (70_001, 16), (127, 9001), (1031, 1100), (400_003, 3)):
            x, copies = torch.randint(100, shape).to(dtype).t(), []
            expected = x.contiguous()
            target(x, copies, True)
            copied = torch.equal(copies[0][1], expected)
            x.zero_()
            copy_back(copies)
            if not (copied and torch.equal(x, expected)):
                wrong.append((dtype, shape))
    return wrong


def test_a_transposed_tensor_of_many_tiles_is_copied_both_ways():
    assert ranks.values(large_mistakes, 1) == [[]]


def test_any_layout_is_read_and_written_in_the_order_of_its_indices():
    assert ranks.values(mistakes, 1) == [[]]
