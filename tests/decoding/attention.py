"""The attention kernel against float64. As a program, it checks the kernel on Triton's CPU interpreter."""

import torch


def kernel_error(device, dtype, beams, width):
    """The largest relative error, with a mask for each beam and with one that all share."""
    from raycap.decoding.beam_attention import attend

    torch.manual_seed(0)
    queries = (torch.randn(2, beams, 3, width) / 4).to(device, dtype).transpose(1, 2)
    keys, values = torch.randn(2, 2, 3, 96, width).to(device, dtype)[..., :80, :]
    errors = []
    for shape, scale in (((2, 3, beams, 80), 1.0), ((2, 1, 1, 80), 0.3)):
        mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.7, -torch.inf)
        mask[..., :40], mask[..., 70] = -torch.inf, 0
        mask = mask.to(device, dtype)
        expected = (queries.double() @ keys.double().mT * scale + mask).softmax(-1) @ values.double()
        errors.append(float((attend(queries, keys, values, mask, scale) - expected).norm() / expected.norm()))
    return float(torch.tensor(errors).max())


def built_for(architecture, width, tall=16):
    """The kernel in bf16, for a GPU that need not be there."""
    import triton
    from triton.backends.compiler import GPUTarget

    from raycap.decoding.beam_attention import BLOCK, _attend, warps_for

    fixed = {"SCALE": 0.0625, "BEAMS": 6, "WIDTH": width, "TALL": tall, "WIDE": width, "BLOCK": BLOCK}
    types = {name: "*bf16" if place < 5 else "i32" for place, name in enumerate(_attend.arg_names)}
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(types) - len(fixed))}
    source = triton.compiler.ASTSource(_attend, types | dict.fromkeys(fixed, "constexpr"), fixed, aligned)
    options = {"num_warps": warps_for(tall, width), "num_stages": 1}
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


if __name__ == "__main__":
    print(*(kernel_error("cpu", torch.float32, *shape) for shape in ((1, 64), (3, 8), (17, 24))))
