"""raycap's decoding and scorer as a GPU's actor uses them, against a DataLoader loop. It needs no Ray."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import SOURCE, Inputs
from benchmarks.machine import CORES
from benchmarks.peers.onnx_taggers import resized
from benchmarks.taggers import BACKBONE, SIZE, draw_taggers, tagger
from benchmarks.timing import in_turns, timed

IMAGES_A_CORE = 2048

Side = Callable[[Sequence[str]], np.ndarray]


def _batches(
    files: Sequence[str], read: Callable[[str], np.ndarray], batch: int, workers: int, **options: Any
) -> Any:
    import torch

    def collate(names: list[str]) -> Any:
        return torch.from_numpy(np.stack([*map(read, names)]))

    return torch.utils.data.DataLoader(files, batch, num_workers=workers, collate_fn=collate, **options)  # type: ignore[arg-type]


def dataloader(weights: Path, batch: int, workers: int, device: str) -> Side:
    """The tagger as plain PyTorch runs it best: channels-last, in inference mode, and in bf16 on a GPU."""
    import torch

    torch.backends.cudnn.benchmark = on_gpu = device == "cuda"
    model: Any = tagger(weights).to(device, torch.bfloat16 if on_gpu else torch.float32)
    model = model.to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def scores(files: Sequence[str]) -> np.ndarray:
        batches = _batches(files, resized, batch, workers, pin_memory=on_gpu)
        logits = torch.cat([model(each.to(device, non_blocking=True)) for each in batches])
        return logits.float().sigmoid().cpu().numpy()

    return scores


def raycap_methods(weights: Path, batch: int, workers: int, device: str) -> Side:
    from raycap.concepts.taggers.multilabel import Scorer
    from raycap.corpus.images.decode import decode
    from raycap.models.devices import Device

    on_gpu = device == "cuda"
    scorer = Scorer(tagger(weights), Device.choose(on_gpu), on_gpu)

    def scores(files: Sequence[str]) -> np.ndarray:
        batches = _batches(files, lambda file: decode(Path(file).read_bytes(), SIZE), batch, workers)
        return np.concatenate([each.cpu() for each in [scorer.start(each.numpy()) for each in batches]])

    return scores


def compare(folder: Path, repeats: int) -> dict[str, Any]:
    """Both sides are warm: compiling and cuDNN's search are left out. The peer takes its best batch size."""
    inputs, workers = Inputs(folder), CORES - 1
    (weights,) = draw_taggers(folder, 1, inputs.pixels(16, SIZE))
    files = [str(each.file) for each in inputs.first(IMAGES_A_CORE * CORES)]
    own = raycap_methods(weights, 128, workers, "cuda")
    peers = {batch: dataloader(weights, batch, workers, "cuda") for batch in (128, 256, 512)}

    def rate(side: Side) -> float:
        return len(files) / timed(side, files)[0]

    difference = max(float(np.abs(own(files[:512]) - peer(files[:512])).mean()) for peer in peers.values())
    batch = max(peers, key=lambda each: rate(peers[each]))
    sides = {"raycap": partial(rate, own), "peer": partial(rate, peers[batch])}
    return in_turns(sides, repeats, "images_per_second") | {
        "images": len(files),
        "peers_batch_size": batch,
        "mean_difference_of_scores": difference,
        "inputs": SOURCE,
        "model": f"{BACKBONE}, random weights",
    }
