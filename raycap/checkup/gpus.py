"""Whether PyTorch can compute on each of a node's GPUs."""

import torch

from raycap.checkup.comparison import relative_error, seconds_of
from raycap.checkup.findings import Finding, attempted
from raycap.models.devices import Device

_SIDE = 4096


def check_gpus(counted: int) -> dict[str, Finding]:
    """`counted` is how many Ray would hand out here."""
    seen = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not counted:
        return {"GPU": Finding("skipped", "none is in use here")}
    if seen < counted:
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a build without CUDA"
        advice = "Install a PyTorch that suits the driver, or set `device: cpu`."
        return {
            "GPU": Finding("failed", f"Ray counts {counted}, and PyTorch sees {seen}. It {build}. {advice}")
        }
    found = {}
    for index in range(counted):
        with torch.cuda.device(index):
            found[f"GPU {index}"] = attempted(_current_gpu)
    return found


def _current_gpu() -> Finding:
    device, (free, total) = Device.choose(True), torch.cuda.mem_get_info()
    matrix = torch.randn(_SIDE, _SIDE).to(device.dtype)
    there = matrix.to(device.where)
    error = relative_error((there @ there)[:16].cpu(), matrix[:16].float() @ matrix.float())
    speed = 10 * 2 * _SIDE**3 / seconds_of(lambda: [there @ there for _ in range(10)]) / 1e12
    name, bf16 = torch.cuda.get_device_name(), device.dtype == torch.bfloat16
    figures = {"name": name, "memory": total, "free_memory": free, "bf16": bf16, "tflops": speed}
    if not error < 1e-2:
        return Finding("failed", f"{name}: a matrix product differs from the CPU's by {error:.1e}", figures)
    detail = f"{name}, {free / 2**30:.0f} of {total / 2**30:.0f} GB free, {speed:.0f} TFLOPS"
    if not bf16:
        return Finding(
            "warning", f"{detail} in fp32. It has no bf16, so models take twice the memory.", figures
        )
    return Finding("ok", f"{detail} in bf16", figures)
