"""Training's fast paths on random weights, by their results and their gradients."""

from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.captions.adapters import add_lora
from raycap.captions.instructblip import t5_training_pass
from raycap.captions.settings import Lora
from raycap.checkup.comparison import TOLERANCES, compared
from raycap.checkup.decoders import T5, Llama, Recorder
from raycap.checkup.findings import Finding, failure
from raycap.concepts.taggers.cnn import CnnTagger, TaggerObjective, load_backbone
from raycap.decoding.cuda_graphs import cuda_graph
from raycap.decoding.decoder_only.attention import OWN
from raycap.decoding.decoder_only.layers import fuse_decoder
from raycap.decoding.decoder_only.passes import Prompts, label_states
from raycap.decoding.decoder_only.tree import Tree
from raycap.decoding.decoder_only.unmasked import Unmasked
from raycap.models.devices import Device
from raycap.models.padding import places_of
from raycap.training.batch_norm import fused_batch_norm
from raycap.training.objective import Objective
from raycap.training.recorded import RecordedPass
from raycap.training.settings import Training


@torch.enable_grad()
def _with_gradients(work: Callable[[], Tensor], starts: list[Tensor]) -> Tensor:
    """Each part is scaled by its length, so that a long one does not hide the other's error."""
    output = work()
    pull = torch.arange(output.numel(), device=output.device).sin().view(output.shape) + 1
    gradients = torch.cat([each.flatten() for each in torch.autograd.grad(output, starts, pull.to(output))])
    return torch.cat([each.detach().float().flatten() / each.numel() ** 0.5 for each in (output, gradients)])


def _trained(model: nn.Module) -> list[Tensor]:
    return [each for each in model.parameters() if each.requires_grad]


def fused_training(device: Device, kind: type[T5] | type[Llama]) -> Finding:
    """With LoRA's adapters, which are not zero."""
    batch = kind(device)
    add_lora(plain := batch.model, Lora(dropout=0))
    for each in _trained(plain.to(device.where)):
        each.data = 0.02 * torch.randn_like(each, dtype=device.dtype)
    labels, fused = batch.tokens[..., 0].T.contiguous(), deepcopy(plain)

    def states(model: Any) -> Tensor:
        if kind is T5:
            return t5_training_pass.decoder_states(model, batch.states, batch.mask, labels, labels > 0)
        model.config._attn_implementation = OWN
        return label_states(model.model, Prompts(batch.states, batch.mask), labels, labels > 0)

    parts = t5_training_pass.fuse(fused) if kind is T5 else fuse_decoder(fused.model)
    fast, slow = (
        partial(_with_gradients, partial(states, each), _trained(each.get_decoder()))
        for each in (fused, plain)
    )
    found = compared(fast, slow, "the plain layers", TOLERANCES[device.dtype])
    why = next((each.failure for each in parts if each.failure), None)
    return Finding("warning", f"training will run unfused: {why}", found.figures) if why else found


def unmasked_attention(device: Device) -> Finding:
    """Two answers to each prompt, with an image that is seen both ways."""
    rows, image, width = (16, 256, 256) if device.where.type == "cuda" else (2, 16, 8)
    places = torch.arange(image + 16, device=device.where).expand(rows, -1)
    labelled = places[:1, :16] < torch.randint(2, 17, (2 * rows, 1), device=device.where)
    tree = Tree(places >= 0, labelled, ((places >= 4) & (places < image + 4)).long())
    like: dict[str, Any] = {"device": device.where, "dtype": device.dtype, "requires_grad": True}
    given = [torch.randn(1, heads, len(tree.slots), width, **like) for heads in (8, 4, 4)]
    fast, plain = (
        partial(_with_gradients, partial(each.attend, 0, given[0], given[1], given[2], None), given)
        for each in (Unmasked(tree, 2), tree)
    )
    found = compared(fast, plain, "attention with a mask", TOLERANCES[device.dtype])
    return found if Unmasked.is_sound else Finding("warning", "training will use a mask", found.figures)


def shared_batch_norm(device: Device) -> Finding:
    """On one worker. Its speed is not judged, since it stands in for a slower one than PyTorch's."""
    inputs = (torch.randn(16, 32, 28, 28, device=device.where) + 1).to(device.dtype).requires_grad_()
    weight, bias = (torch.randn(32, device=device.where, requires_grad=True) for _ in range(2))
    alone = partial(fused_batch_norm, counts=True, summed=lambda own: own)
    fast, plain = (
        partial(
            _with_gradients, partial(each, inputs, None, None, weight, bias, True), [inputs, weight, bias]
        )
        for each in (alone, functional.batch_norm)
    )
    found = compared(fast, plain, "PyTorch's batch norm", TOLERANCES[device.dtype])
    return Finding("ok", found.detail, found.figures) if found.status == "warning" else found


def lone_update(device: Device) -> Finding:
    """It needs a process group of one."""
    from raycap.training.zero import Sharded

    model = nn.Sequential(*(nn.Linear(width, width + 1) for width in range(100, 200)))
    plain, fast = (Sharded(_Sum(deepcopy(model)), Training(clip=1), device) for _ in range(2))

    def change(sharded: Sharded) -> Tensor:
        return torch.cat([each.flatten() for each in sharded.trial_step()])

    with closing(plain), closing(fast), torch.enable_grad():
        for each in (plain, fast):
            each.backward(each.loss({}))
            each.end_pass()
        fast.update_alone()
        return compared(partial(change, fast), partial(change, plain), "DeepSpeed", TOLERANCES[device.dtype])


class _Sum(Objective):
    def forward(self) -> Tensor:
        return torch.stack([each.sum() for each in self.parameters()]).sum()


class _T5Pass(Objective):
    def forward(self, states: Tensor, mask: Tensor, labels: Tensor, places: Tensor) -> Tensor:
        return t5_training_pass.decoder_states(self.model, states, mask, labels, labels > 0, places)[
            :, 0
        ].sum()


@torch.enable_grad()
def recorded_training(
    device: Device, record: Recorder = cuda_graph, backbone: str = "efficientnet_b0"
) -> Finding:
    """In fp32, since a random network magnifies bf16's rounding past any tolerance."""
    objective = TaggerObjective(CnnTagger(load_backbone(backbone), 100), False).to(device.where).train()
    pixels = torch.randint(256, (16, 64, 64, 3), dtype=torch.uint8, device=device.where)
    batch = {"inputs": pixels, "present": (torch.rand(16, 100, device=device.where) < 0.1).float()}
    return _recorded("taggers", objective, batch, record)


def recorded_t5_training(device: Device, record: Recorder = cuda_graph) -> Finding:
    add_lora((t5 := T5(device)).model, Lora(dropout=0))
    t5.model.encoder.requires_grad_(False)
    objective, labels = (
        _T5Pass(t5.model).to(device.where, torch.float32).eval(),
        t5.tokens[..., 0].T.contiguous(),
    )
    objective.training = True  # Its layers draw no dropout, so that two passes can be compared.
    batch = {"states": t5.states.float(), "mask": t5.mask, "labels": labels, "places": places_of(labels > 0)}
    return _recorded("T5", objective, batch, record)


@torch.enable_grad()
def _recorded(name: str, objective: Objective, batch: dict[str, Tensor], record: Recorder) -> Finding:
    try:
        recorded = RecordedPass(objective, batch, record)
    except (ArithmeticError, RuntimeError) as error:
        return Finding("warning", f"{name} will train without a CUDA graph: {failure(error).detail}")
    fast, plain = (
        partial(_with_gradients, partial(each, **batch), _trained(objective))
        for each in (recorded, objective)
    )
    return compared(fast, plain, "plain launches", 1e-2)
