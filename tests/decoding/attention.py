"""The attention kernel against float64. As a program, it checks the kernel on Triton's CPU interpreter."""

import torch


def kernel_error(device, dtype, beams, width):
    """The largest relative error, with a mask for each beam and with one that all share."""
    from raycap.decoding.beam_attention import attend

    torch.manual_seed(0)
    queries = (torch.randn(2, beams, 3, width) / 4).to(device, dtype).transpose(1, 2)
    keys, values = torch.randn(2, 2, 3, 96, width).to(device, dtype)[..., :80, :]
    errors = []
    for shape in ((2, 3, beams, 80), (2, 1, 1, 80)):
        mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.7, -torch.inf)
        mask[..., :40], mask[..., 70] = -torch.inf, 0
        mask = mask.to(device, dtype)
        expected = (queries.double() @ keys.double().mT + mask).softmax(-1) @ values.double()
        errors.append(float((attend(queries, keys, values, mask) - expected).norm() / expected.norm()))
    return float(torch.tensor(errors).max())


if __name__ == "__main__":
    print(*(kernel_error("cpu", torch.float32, *shape) for shape in ((1, 64), (3, 8), (17, 24))))
