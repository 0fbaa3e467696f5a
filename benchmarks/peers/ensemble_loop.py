"""The peer of `sweep`: a NumPy loop in one process, which shares no code with raycap."""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def main(folder: str, members: int, thresholds: list[float], configurations: int) -> dict[str, Any]:
    """Draws what raycap's `random` search draws, and saves each configuration's F1."""
    chosen = []
    for index in range(members):
        stored = np.load(f"{folder}/{index}.npz")
        scores = stored["scores"].ravel()
        places = np.flatnonzero(scores >= np.float32(thresholds[0]))
        chosen.append((places, scores[places]))
    rows, columns = ({key: at for at, key in enumerate(stored[name].tolist())} for name in ("ids", "cuis"))
    gold = np.zeros((len(rows), len(columns)), bool)
    with Path(folder, "valid_concepts.csv").open() as file:
        for row in csv.DictReader(file):
            gold[rows[row["ID"]], [columns[cui] for cui in row["CUIs"].split(";") if cui]] = True

    cells = np.unique(np.concatenate([places for places, _ in chosen]))
    masks = [[np.isin(cells, own[scores >= np.float32(cut)]) for cut in thresholds] for own, scores in chosen]
    images, correct, sizes = cells // len(columns), gold.ravel()[cells], gold.sum(1)
    choices = [len(thresholds)] * members + [3] * (members - 1) + [members]
    drawn, found = np.random.default_rng(0).integers(choices, size=(configurations, len(choices))), []
    for *picks, level in drawn.tolist():
        settings = zip(masks, picks[:members], [1, *picks[members:]], strict=True)
        elected = sum(mask[cut] * np.int8(weight) for mask, cut, weight in settings) > level
        hits = np.bincount(images[elected & correct], minlength=len(rows))
        total = np.bincount(images[elected], minlength=len(rows)) + sizes
        found.append(np.where(total, 2 * hits / np.maximum(total, 1), 1).mean())
    np.save(f"{folder}/f1.npy", found)
    return {"best": int(np.argmax(found))}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
