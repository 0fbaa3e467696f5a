"""How often an explanation's peak falls inside a phantom's lesion.

`python -m tests.explain.pointing RUN` prints the figures of a finished demo run.
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import torch

from raycap.api.pinning import pin
from raycap.api.predict import outline_of, record_of
from raycap.corpus.phantoms import SIZE
from raycap.explain.explainer import ConceptExplainer, View, WordExplainer
from raycap.explain.regions import WHOLE, regions_in
from raycap.explain.terms import Term, TermFinder
from raycap.job.workspace import STORE
from raycap.models.devices import Device
from raycap.steps.captions.vision_tokens import base_captioner, captioner_input
from raycap.steps.explain.terms_and_frames import NAMES
from raycap.store.folder import Folder
from raycap.store.shards import Shard, read_all

RANDOM_TAGGERS = 10


def lesions_in(corpus):
    """Each test lesion's CUI and box. The phantoms' right and bottom pixels are inside the box."""
    with (Path(corpus) / "test_boxes.csv").open() as file:
        return {
            key: (cui, (np.array(edges, int) + np.array([0, 0, 1, 1])) / SIZE)
            for key, cui, *edges in list(csv.reader(file))[1:]
        }


def hit_rate(rows, lesions):
    """An image whose lesion has no region is a miss."""

    def hits(regions, cui, box):
        peak = next((region.peak for region in regions if region.cui == cui), None)
        return peak is not None and box[0] <= peak[0] <= box[2] and box[1] <= peak[1] <= box[3]

    return float(np.mean([hits(row, *lesion) for row, lesion in zip(rows, lesions, strict=True)]))


def pointing(run, step="explain", captioner=True):
    """`default` is from the step's stored rows. `chance` is that of a uniform random point."""
    folder, device = Folder(run), Device.choose(False)
    record = record_of(folder)
    node, truth = outline_of(record).nodes[step], lesions_in(record["job"]["data"])
    pin(folder, record, node.lineage())
    lesions, frames = list(truth.values()), [WHOLE] * len(truth)

    def rows(source):
        result = folder / STORE / record["steps"][source.name]["rows"]["test"]
        is_text = source.step.yields in ("captions", "explanations")
        shards = [
            Shard(result, number, is_text)
            for number in range(sum(name[0].isdigit() for name in result.names()))
        ]
        return read_all(shards).take(list(truth)).values

    figures = {
        "lesions": len(lesions),
        "chance": float(np.mean([(box[2] - box[0]) * (box[3] - box[1]) for _, box in lesions])),
        "default": hit_rate(map(regions_in, rows(node)), lesions),
    }
    tagger, pixels = node.input("tagger"), View(torch.tensor(rows(node.input("images"))), frames)

    def cam(model):
        explain = ConceptExplainer(device.serve(model), tagger.fit.facts["vocabulary"], 0.5)
        found = explain(pixels, [[Term("lesion", None, cui)] for cui, _ in lesions])
        return hit_rate([row.values() for row in found], lesions)

    def randomised(seed):
        torch.manual_seed(seed)
        return cam(tagger.step.network(tagger, tagger.fit.facts))

    rates = [randomised(seed) for seed in range(RANDOM_TAGGERS)]
    figures |= {"cam": cam(tagger.step.trained(tagger)), "cam_random": float(np.mean(rates))}
    figures["cam_random_each"] = [round(rate, 2) for rate in rates]
    if not captioner:
        return figures

    source, tokens = node.input("captioner"), node.input("features")
    view, captions = (
        View(torch.tensor(rows(captioner_input(tokens))), frames),
        [row[0] for row in rows(node.input("captions"))],
    )
    terms = list(map(TermFinder(json.loads(node.fit.read(NAMES))), captions))

    def qformer(model):
        explain = WordExplainer(device.serve(model), 0, 0.5)
        found = explain(view, [source.step.prompt] * len(terms), captions, terms, [{}] * len(terms))
        return hit_rate([row.values() for row in found], lesions)

    # The demo's base model has random weights.
    return figures | {
        "qformer": qformer(source.step.trained(source, tokens, device)),
        "qformer_random": qformer(base_captioner(tokens, device)),
    }


def check_pointing(run, step="explain"):
    """For a finished demo run, whose step has a tagger."""
    figures = pointing(run, step, captioner=False)
    assert figures["default"] >= 0.8, figures
    assert figures["cam_random"] <= figures["chance"] + 0.12, figures


if __name__ == "__main__":
    print(json.dumps(pointing(sys.argv[1]), indent=1))
