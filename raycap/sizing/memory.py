"""The bytes that one worker holds, to train a model or to run it."""

from dataclasses import dataclass

from raycap.engine.resources import Placement
from raycap.settings import Quantize, ServingPrecision
from raycap.sizing.shapes import Stack, Weights
from raycap.training.passes import PASSES_IN_A_SEARCH
from raycap.training.settings import Training

GB = 2**30
# Python with torch, transformers and Ray, and for training DeepSpeed. Measured on CPUs.
_PROCESS, _TRAINING_PROCESS = 0.5 * GB, 0.8 * GB
# CUDA's libraries in host memory, and its context and workspaces on the GPU. Not measured.
_CUDA_ON_HOST, _CUDA_ON_GPU = 1.5 * GB, 1.0 * GB
# Four bits, and a scale in fp32 for each block of 64.
_NF4_BYTES = 0.5 + 4 / 64
_LARGEST_BUCKET = 1024 * 100_000


@dataclass(frozen=True)
class Memory:
    counted: float = 0
    """Weights, gradients and the optimizer's state, which follow from the number of parameters."""
    guessed: float = 0
    """Activations, caches and the process itself."""
    mapped: float = 0
    """Weights that are read in place from their files, which a node's workers share."""

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(self.counted + other.counted, self.guessed + other.guessed, self.mapped + other.mapped)

    @property
    def total(self) -> int:
        return round(self.counted + self.guessed + self.mapped)


@dataclass(frozen=True)
class Estimate:
    host: Memory = Memory()
    gpu: Memory = Memory()
    disk: int = 0
    """What the step leaves in the store."""
    checkpoints: int = 0
    """What it also holds there while it runs."""
    weights: Weights | None = None

    def __add__(self, other: "Estimate") -> "Estimate":
        disk, checkpoints = self.disk + other.disk, self.checkpoints + other.checkpoints
        return Estimate(
            self.host + other.host, self.gpu + other.gpu, disk, checkpoints, self.weights or other.weights
        )


def value_bytes(precision: ServingPrecision, placement: Placement) -> int:
    """`auto` and `native` are taken for bf16 on any GPU, and on no CPU."""
    return 2 if precision == "bf16" or (precision in ("auto", "native", "fp8") and placement.gpus) else 4


def held_as(quantize: Quantize | None, precision: ServingPrecision) -> Quantize | None:
    """Weights in fp8 take the room of those in int8."""
    return quantize or ("int8" if precision == "fp8" else None)


def weight_bytes(weights: Weights, size: int, quantize: Quantize | None) -> float:
    saved = size - {"nf4": _NF4_BYTES, "int8": 1, None: size}[quantize]
    return weights.total * size - weights.quantisable * saved


def on_device(memory: Memory, placement: Placement) -> Estimate:
    return Estimate(gpu=memory) if placement.gpus else Estimate(host=memory)


def process(placement: Placement, trains: bool = False) -> Estimate:
    own = Estimate(Memory(guessed=_TRAINING_PROCESS if trains else _PROCESS))
    return (
        own + Estimate(Memory(guessed=_CUDA_ON_HOST), Memory(guessed=_CUDA_ON_GPU)) if placement.gpus else own
    )


def inference(
    weights: Weights, working: float, size: int, placement: Placement, quantize: Quantize | None = None
) -> Estimate:
    """`working` is the bytes of a batch's activations, and `size` those of one value."""
    held = weight_bytes(weights, size, quantize)
    in_place = not placement.gpus and size == 4 and not quantize
    memory = Memory(0, working, held) if in_place else Memory(held, working)
    return Estimate(weights=weights) + process(placement) + on_device(memory, placement)


def rows_in_a_pass(settings: Training, placement: Placement) -> int:
    return -(-settings.batch_size // (placement.workers * (settings.accumulation or 1)))


def rows_in_a_search(settings: Training, placement: Placement) -> int:
    rows = rows_in_a_pass(settings, placement) * (PASSES_IN_A_SEARCH if placement.gpus else 1)
    return min(rows, -(-settings.batch_size // placement.workers))


def training(
    weights: Weights,
    working: float,
    size: int,
    settings: Training,
    placement: Placement,
    nf4: bool = False,
    decodes: bool = False,
) -> Estimate:
    """Under ZeRO. `size` is the bytes of one of the model's weights."""
    workers, stage, trained = placement.workers, settings.zero_stage, weights.trained
    whole = weight_bytes(weights, size, "nf4" if nf4 else None)
    # 4-bit weights are not sharded.
    sharded = whole - weights.quantisable * _NF4_BYTES * nf4 if stage == 3 else 0
    gathered = sharded if decodes and (workers > 1 or settings.offload) else 0
    # The fp32 weights, both of Adam's moments, and the gradients in fp32 during a step.
    optimizer = (20 if settings.average else 16) * trained / workers
    gradients = size * trained / (1 if stage == 1 else workers)
    movable = optimizer + sharded / workers + (0 if stage == 1 else gradients)
    resident = whole - sharded + gathered + (gradients if stage == 1 else 0)
    bucket = size * min(trained, _LARGEST_BUCKET)
    state = Estimate(Memory(movable)) if settings.offload else on_device(Memory(movable), placement)
    # A checkpoint has the fp32 weights and both moments, and the last one goes once the next is whole.
    stored = Estimate(
        disk=4 * trained, checkpoints=2 * (16 if settings.average else 12) * trained, weights=weights
    )
    return (
        stored
        + process(placement, trains=True)
        + state
        + on_device(Memory(resident, working + bucket), placement)
    )


def learning_to_write(
    stack: Stack,
    prompt: int,
    written: int,
    copies: int,
    size: int,
    recomputes: bool,
    reads_once: bool = False,
) -> float:
    """The bytes that one prompt with `copies` texts keeps for the backward pass."""
    if stack.has_encoder:
        values = stack.kept(prompt, 0, recomputes) + copies * stack.kept(written, prompt, recomputes)
    elif reads_once:
        values = stack.kept(prompt + copies * written, 0, recomputes)
    else:
        values = copies * stack.kept(prompt + written, 0, recomputes)
    # The logits, their log-softmax and its gradient, in fp32.
    return size * values + 3 * 4 * copies * written * stack.vocabulary


def writing(stack: Stack, prompt: int, written: int, beams: int, size: int) -> float:
    """The bytes of one prompt's keys and values, its reading, and a step's scores."""
    entries = (
        prompt + beams * written if stack.has_encoder or stack.shares_prompts else beams * (prompt + written)
    )
    return (
        size * (2 * stack.layers * stack.cached * entries + stack.layer(prompt) / 2)
        + 3 * 4 * beams * stack.vocabulary
    )
