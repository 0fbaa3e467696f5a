"""Training runs for the tests of the loop. As a program, it is one of two workers that run them all."""

import json
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import distributed

from raycap.captions.adapters import fit_frozen_layers
from raycap.captions.captioner import Captioner
from raycap.captions.instructblip.recipes import apply_recipe
from raycap.captions.instructblip.tower import Tower
from raycap.captions.mixer import MixerObjective
from raycap.captions.objective import CaptionObjective
from raycap.captions.rewarded import Target
from raycap.captions.settings import Exploring, Lora, Mixing
from raycap.concepts.taggers.cnn import CnnTagger, TaggerObjective, load_backbone
from raycap.decoding import cuda_graphs
from raycap.models import fusing
from raycap.models.devices import Device
from raycap.pretrained import Source
from raycap.store.folder import Folder
from raycap.training import pieces, speedups
from raycap.training.batches import encoded_together
from raycap.training.objective import Examples
from raycap.training.passes import StartAgain
from raycap.training.settings import Training
from tests.training.cards import PretendedCard

# 17 rows leave one for the last step, so one worker has nothing to do in it.
ROWS = 17
BASE = {
    "epochs": 2,
    "batch_size": 8,
    "learning_rate": 2e-3,
    "weight_decay": 0.1,
    "clip": 0.5,
    "patience": None,
}
RESUMED = {"checkpoint_steps": 2, "schedule": "cosine"}

SCENARIOS = {
    **{f"stage{stage}": {"train": {"zero_stage": stage}} for stage in (1, 2, 3)},
    **{f"accumulated{stage}": {"train": {"zero_stage": stage, "accumulation": 3}} for stage in (1, 2, 3)},
    **{
        f"offloaded{stage}": {"train": {"zero_stage": stage, "offload": True, "accumulation": 2, "epochs": 1}}
        for stage in (1, 2, 3)
    },
    # At 32 pixels the last layers have one position, so the last step's one image gives them one value.
    "one_value": {"model": "tagger", "size": 32, "train": {"epochs": 1}},
    "shared_norm": {"model": "tagger", "train": {"epochs": 1, "learning_rate": 1e-4}},
    "fused_norm": {"model": "tagger", "cards": (1, 1), "train": {"epochs": 1, "learning_rate": 1e-4}},
    "shared_norm3": {
        "model": "tagger",
        "train": {"epochs": 1, "learning_rate": 1e-4, "zero_stage": 3, "activation_checkpointing": True},
    },
    **{
        f"unrounded{stage}": {
            "precision": "bf16",
            "train": {"zero_stage": stage, "epochs": 1, "learning_rate": 1e-9, "offload": stage == 3},
        }
        for stage in (2, 3)
    },
    **{
        f"averaged{stage}": {"train": {"zero_stage": stage, "average": 0.8, "keep": "best_or_start"}}
        for stage in (2, 3)
    },
    **{f"sized{stage}": {"cards": (2**40, 1), "train": {"zero_stage": stage}} for stage in (2, 3)},
    "unclipped": {"train": {"clip": 0}},
    "recomputed_activations": {"train": {"activation_checkpointing": True, "zero_stage": 3}},
    "llama": {"model": "llama", "train": {"zero_stage": 3}},
    "paper": {"recipe": "ds4dh", "train": {"zero_stage": 3}},
    "pixels": {"pixels": True, "train": {"zero_stage": 3}},
    "tagger": {"model": "tagger", "freeze_norm": True, "train": {"activation_checkpointing": True}},
    "bf16": {"precision": "bf16", "pixels": True},
    "bf16_tagger": {"model": "tagger", "freeze_norm": True, "precision": "bf16"},
    "nan": {"poison": 5, "train": {"checkpoint_steps": 2}},
    "early": {"train": {"epochs": 30, "patience": 2, "learning_rate": 2e-2, "schedule": "plateau"}},
    "last": {"train": {"epochs": 5, "learning_rate": 2e-2, "keep": "last"}},
    "other_stage": {
        "stop": 5,
        "train": {"checkpoint_steps": 2},
        "then": {"zero_stage": 3, "accumulation": 2},
    },
    "other_workers": {"stop": 5, "train": {"checkpoint_steps": 2, "zero_stage": 3}, "then": None},
}
RESUMES = {
    **{f"lora{stage}": {"recipe": "lora", "train": RESUMED | {"zero_stage": stage}} for stage in (1, 2, 3)},
    "lora_bf16": {"recipe": "lora", "precision": "bf16", "train": RESUMED},
    "lora_offloaded": {"recipe": "lora", "precision": "bf16", "train": RESUMED | {"offload": True}},
    "batch_norm": {"model": "tagger", "train": RESUMED},
    "averaged": {"model": "tagger", "freeze_norm": True, "train": RESUMED | {"average": 0.8}},
    "spoilt": {"train": RESUMED | {"keep": "best_or_start", "learning_rate": 8, "zero_stage": 3}},
}
ROOMY = {"cards": (2**40, 2**40)}
# In an epoch's last step, only the first worker's batch has the recorded shape.
RECORDED = ROOMY | {"model": "tagger", "freeze_norm": True, "train": {"batch_size": 6}}
SCENARIOS |= {
    "recorded": RECORDED | {"recording": (0, 1)},
    "recorded_by_one": RECORDED | {"recording": (0,)},
    "fused_by_one": ROOMY | {"fusing": (0,)},
    "unfused_on_one": ROOMY | {"fusing": (0, 1), "failing": 1},
}
MIXED = {"mixer": True, "recipe": "bridge"}
SCENARIOS |= {
    "mixer2": MIXED | {"train": {"zero_stage": 2}},
    "mixer3": MIXED | {"train": {"zero_stage": 3, "accumulation": 2, "checkpoint_steps": 2}},
    "mixer_sized": MIXED | {"cards": (2**40, 1), "train": {"zero_stage": 3}},
    "mixer_uneven": MIXED
    | {"uneven": True, "model": "llama", "pixels": True, "train": {"zero_stage": 3, "epochs": 1}},
}
# In bf16, another division into passes rounds otherwise, and so soon draws other samples.
RESUMES["mixer3_bf16"] = SCENARIOS["mixer3"] | {"precision": "bf16"}
SCENARIOS["mixer3_resumed"] = SCENARIOS["mixer3"] | {"stop": 5}
for name, scenario in RESUMES.items():
    SCENARIOS |= {name: scenario, f"{name}_resumed": scenario | {"stop": 5}}


def mixer_of(model, targets, uneven):
    """If uneven, one worker ends every caption at its second token, and the other at its twentieth."""
    least = (1 + 18 * distributed.get_rank()) if uneven else 0
    settings = Mixing(
        alpha=0.8, samples=2, explore=Exploring(min_tokens=least, max_tokens=24 if uneven else 5)
    )
    if uneven:
        lift = 50.0 * (torch.arange(model.language_model.config.vocab_size) == model.text.end)
        model.language_model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + lift)
    objective = MixerObjective(
        model, settings, lambda captions, *_: np.array([len(each) / 20 for each in captions])
    )
    return objective, [Target(str(row), row, "", tokens, "Describe.") for row, tokens in enumerate(targets)]


def build(scenario, models):
    """The objective, its examples and its settings. LoRA brings dropout, and nothing else has any."""
    torch.manual_seed(0)
    rng, kind = np.random.default_rng(0), scenario.get("model", "t5")
    pixels = rng.integers(0, 256, (2 * ROWS, 32, 32, 3), dtype=np.uint8)
    if kind == "tagger":
        objective = TaggerObjective(
            CnnTagger(load_backbone("test_resnet"), 6, scenario.get("size", 64)),
            "freeze_norm" in scenario,
            3.0,
        )
        inputs, targets = pixels, [rng.choice(6, rng.integers(4), replace=False).tolist() for _ in pixels]
    else:
        source = Source(models[kind])
        tower = Tower.load(source, torch.float32)
        model = Captioner.load(source, torch.float32, tower if "pixels" in scenario else None)
        apply_recipe(model, scenario.get("recipe", "full"), Lora(rank=2, dropout=0.3))
        objective = CaptionObjective(model, "Describe.", qformer_rate=0.5)
        inputs = pixels if "pixels" in scenario else tower(torch.tensor(pixels)).numpy()
        targets = [[*rng.integers(4, 60, rng.integers(1, 20)).tolist(), 1] for _ in pixels]
        if "mixer" in scenario:
            objective, targets = mixer_of(model, targets, "uneven" in scenario)
    train = Examples(targets[:ROWS], lambda rows: inputs[list(rows)])
    valid = Examples(targets[ROWS:], lambda rows: inputs[ROWS:][list(rows)])
    return objective, train, valid, Training(**BASE | scenario.get("train", {}))


def state_of(loop):
    return {
        (kind, name): values.tolist()
        for kind in loop.checkpoints.kinds
        for name, (_, values) in loop.sharded.fragments(kind).items()
    }


def with_fast_paths(scenario):
    """On their own, the workers that the scenario names would record a pass, or fuse the layers."""
    rank, patches = distributed.get_rank(), ExitStack()
    changes = [(speedups, "_FEWEST_TO_RECORD", 1), (cuda_graphs, "cuda_graph", lambda step: step)]
    if rank in scenario.get("recording", ()):
        changes += [(cuda_graphs, "may_record", lambda where: True)]
    if rank in scenario.get("fusing", ()):
        changes += [(fusing, name, lambda *_: True) for name in ("may_fuse", "repays")]
        changes += [(fusing, "BACKEND", "aot_eager")]
    if "failing" in scenario:
        fails = rank == scenario["failing"]
        changes += [
            (Captioner, "fuse", lambda self: fails and fusing.Fused(abs, "abs").give_up("no compiler"))
        ]
    for change in changes:
        patches.enter_context(patch.object(*change))
    return patches


def run(scenario, models, folder, saved=None):
    from raycap.training.loop import Diverged, Loop

    objective, train, valid, settings = build(scenario, models)
    device = Device.choose("gpu" in scenario, scenario.get("precision", "fp32"))
    if "nf4" in scenario:
        fit_frozen_layers(objective.model, device, nf4=True)
    card = PretendedCard(scenario["cards"][distributed.get_rank()]) if "cards" in scenario else None
    with card.counting() if card else nullcontext():
        loop = Loop(objective, train, valid, settings, device, Folder(folder), card or scenario.get("card"))
    resumed = {"resumed_at": len(loop.history.losses), "plan": asdict(loop.plan), "fused": loop.norm.is_fused}
    if saved and "then" not in scenario:
        resumed["restored_exactly"] = state_of(loop) == saved

    def on_step(history):
        nonlocal saved
        if len(history.losses) + 1 == scenario.get("stop"):
            saved = state_of(loop)
        if len(history.losses) == scenario.get("stop"):
            raise InterruptedError
        if len(history.losses) == scenario.get("poison") and distributed.get_rank() == 1:
            objective.register_forward_hook(lambda module, inputs, loss: loss * torch.nan)

    try:
        return asdict(loop.run(on_step)) | resumed
    except Diverged as error:
        return {"error": str(error)}
    except StartAgain as error:
        return {"plan": asdict(error.plan)}
    except InterruptedError:
        distributed.barrier()
        if (then := scenario.get("then", {})) is None:
            return {}
        again = scenario | {"stop": None, "train": scenario["train"] | then}
        return run(again, models, folder, saved) | {"interrupted": loop.history.losses}


if __name__ == "__main__":
    root, models, rank = Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    # Small enough that pieces end inside tensors, and that each worker has several.
    pieces.PIECE_VALUES = 20_011
    distributed.init_process_group("gloo", f"file://{root}/group", rank=rank, world_size=2)
    results = {}
    for name, scenario in SCENARIOS.items():
        with with_fast_paths(scenario):
            results[name] = run(scenario, models, root / name)
    results["encoded"] = encoded_together(
        lambda labels: [[each, len(labels)] for each in labels], [*range(5)]
    )
    (root / f"results-{rank}.json").write_text(json.dumps(results))
