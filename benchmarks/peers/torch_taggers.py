"""The peers of `tag` on a GPU: image files to a submission, with PyTorch. They share no code with raycap.

The model runs in bf16 and channels-last, and loads while the workers read. The host never waits for it
before the end. It is not compiled, which would take longer than the whole command does.
"""

import csv
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks.peers.onnx_taggers import CORES, SIZE, resized

_FILE_READERS = 4
_MOST_CONCEPTS = 100
"""A submission may give an image no more."""


class Tagger(nn.Module):
    """A timm backbone, generalised-mean pooling and a linear head, under the names of raycap's weights."""

    def __init__(self, backbone: str, weights: str, where: torch.device) -> None:
        import timm
        from safetensors.torch import load_file

        super().__init__()
        state, self.dtype = load_file(weights), torch.bfloat16 if where.type == "cuda" else torch.float32
        self.backbone: Any = timm.create_model(backbone, num_classes=0)
        self.head = nn.Linear(self.backbone.num_features, len(state["head.bias"]))
        self.exponent = state.pop("pool.exponent").to(where)
        self.load_state_dict(state)
        self.mean, self.spread = (
            255 * torch.tensor(self.backbone.pretrained_cfg[name], device=where).view(3, 1, 1)
            for name in ("mean", "std")
        )
        self.eval().to(where, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> Tensor:
        images = ((pixels - self.mean) / self.spread).to(self.dtype, memory_format=torch.channels_last)
        features = self.backbone.forward_features(images).float().clamp(min=1e-6)
        pooled = features.pow(self.exponent.view(-1, 1, 1)).mean((2, 3)).pow(1 / self.exponent)
        return self.head(pooled.to(self.dtype))


def _pictures(files: list[str]) -> Tensor:
    return torch.from_numpy(np.stack([*map(resized, files)]))


def dataloader(files: Any, batch: int, where: torch.device) -> Iterator[Tensor]:
    """Pillow on every core but the model's."""
    workers, pins = max(1, CORES - 1), where.type == "cuda"
    batches = iter(DataLoader(files, batch, num_workers=workers, collate_fn=_pictures, pin_memory=pins))
    return (each.to(where, non_blocking=True).permute(0, 3, 1, 2) for each in batches)


def _contents(files: list[str]) -> tuple[Tensor, list[int]]:
    """One tensor, because each that leaves a worker costs a block of shared memory."""
    contents = [Path(file).read_bytes() for file in files]
    return torch.frombuffer(bytearray().join(contents), dtype=torch.uint8), [*map(len, contents)]


def nvjpeg(files: Any, batch: int, where: torch.device) -> Iterator[Tensor]:
    """torchvision decodes a batch on a stream of its own, while the model computes the last one."""
    batches = iter(DataLoader(files, batch, num_workers=min(CORES, _FILE_READERS), collate_fn=_contents))
    if where.type != "cuda":
        return (_decoded(content, sizes, where) for content, sizes in batches)
    decoding = torch.cuda.Stream()

    def beside_the_model(content: Tensor, sizes: list[int]) -> Tensor:
        # nvJPEG's hardware heeds no stream, and would write into freed memory that kernels have yet to read.
        decoding.synchronize()
        with torch.cuda.stream(decoding):
            pixels = _decoded(content, sizes, where)
        torch.cuda.current_stream().wait_stream(decoding)
        pixels.record_stream(torch.cuda.current_stream())
        return pixels

    return (beside_the_model(*each) for each in batches)


def _decoded(content: Tensor, sizes: list[int], where: torch.device) -> Tensor:
    from torchvision.io import ImageReadMode, decode_jpeg

    images = decode_jpeg(list(content.split(sizes)), ImageReadMode.RGB, where)
    squares = [
        functional.interpolate(each[None].float(), SIZE, mode="bicubic", antialias=True) for each in images
    ]
    return torch.cat(squares).round_().clamp_(0, 255)


@torch.inference_mode()
def main(side: str, folder: str, backbone: str, weights: str, batch: int, device: str, out: str) -> None:
    """Prints the time at which each batch was handed to the model."""
    files, where = sorted(each.path for each in os.scandir(folder)), torch.device(device)
    batches = {"dataloader": dataloader, "nvjpeg": nvjpeg}[side](files, batch, where)
    model, best, times = Tagger(backbone, weights, where), [], []
    for pixels in batches:
        logits, columns = model(pixels).topk(_MOST_CONCEPTS)
        best.append(columns.where(logits >= 0, -1))
        times.append(time.time())
    names = [f"C{column:07}" for column in range(model.head.out_features)]
    concepts: list[list[str]] = [[] for _ in files]
    chosen = (columns := torch.cat(best)) >= 0
    for row, column in zip(chosen.nonzero()[:, 0].tolist(), columns[chosen].tolist(), strict=True):
        concepts[row].append(names[column])
    with open(out, "w", newline="") as file:
        rows = ((Path(path).stem, ";".join(cuis)) for path, cuis in zip(files, concepts, strict=True))
        csv.writer(file).writerows([("ID", "CUIs"), *rows])
    print(json.dumps(times))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
