"""A decoder's layer as two fused halves, one on each side of its attention, for training and decoding."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raycap.decoding.decoder_only.attention import LANGUAGE_MODELS, Attend
from raycap.models import fusing
from raycap.models.fusing import Fused, require_close, same_draws

_Rotation = tuple[Tensor, Tensor]


def fuse_decoder(decoder: Any) -> list[Fused]:
    """From now on its passes that are given `attend` are fused. Add any adapters first."""
    if isinstance(known := getattr(vars(decoder.layers[0]).get("forward"), "func", None), _Halves):
        return [known.before, known.after]
    halves = _Halves(type(decoder.layers[0]).__name__)
    for layer in decoder.layers:
        vars(layer)["forward"] = partial(halves, layer)
    return [halves.before, halves.after]


class FusedInTime:
    """Times a worker's batches, and fuses the model once the rows that are still to come would repay that.

    A server does not know its `rows`, and so is taken to go on for as long as it has worked already.
    """

    def __init__(self, language_model: Any, rows: int) -> None:
        self.model, self.rows, self.is_warm = language_model, rows, False
        self.is_open_ended, self.spent = not rows, 0.0

    @contextmanager
    def batch(self, rows: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds, model = time.perf_counter() - started, self.model
        self.rows, self.spent = self.rows - rows, self.spent + seconds
        ahead = self.spent if self.is_open_ended else seconds / rows * self.rows
        is_able = model.config.model_type in LANGUAGE_MODELS and fusing.may_fuse(model.device)
        if self.is_warm and is_able and fusing.repays("decoding", ahead):
            fuse_decoder(model.base_model)
        self.is_warm = True


def _before(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From (tokens, width) to queries, keys and values: (tokens, heads, width)."""
    own, normed = layer.self_attn, layer.input_layernorm(hidden)
    queries = own.q_proj(normed).unflatten(1, (-1, own.head_dim))
    keys = own.k_proj(normed).unflatten(1, (-1, own.head_dim))
    values = own.v_proj(normed).unflatten(1, (-1, own.head_dim))
    if hasattr(own, "q_norm"):
        queries, keys = own.q_norm(queries), own.k_norm(keys)
    return _rotated(queries, cos, sin), _rotated(keys, cos, sin), values


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def _after(layer: Any, hidden: Tensor, mixed: Tensor) -> Tensor:
    change = layer.self_attn.o_proj(mixed)
    if hasattr(layer, "pre_feedforward_layernorm"):
        hidden = hidden + layer.post_attention_layernorm(change)
        return hidden + layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(hidden)))
    hidden = hidden + change
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def _whole(
    before: Callable[..., Any],
    after: Callable[..., Tensor],
    layer: Any,
    states: Tensor,
    position_embeddings: _Rotation,
    attend: Attend,
) -> Tensor:
    """The halves see one list of tokens, so one compilation serves prompts, beams and training batches."""
    own, shape = layer.self_attn, states.shape[:2]
    hidden = states.flatten(0, 1)
    cos, sin = (each.expand(*shape, -1).flatten(0, 1) for each in position_embeddings)
    queries, keys, values = (
        each.unflatten(0, shape).transpose(1, 2) for each in before(layer, hidden, cos, sin)
    )
    window = getattr(own, "sliding_window", getattr(own.config, "sliding_window", None))
    options = {"scale": own.scaling, "dropout_p": own.attention_dropout if own.training else 0.0}
    mixed = attend(own.layer_idx, queries, keys, values, window, **options)
    return after(layer, hidden, mixed.reshape(len(hidden), -1)).view_as(states)


class _Halves:
    def __init__(self, name: str) -> None:
        self.before, self.after = (
            Fused(_before, f"{name}'s first half"),
            Fused(_after, f"{name}'s second half"),
        )
        self.alike = set[int]()
        """The layers for which the halves were seen to compute what transformers' own code does."""

    def __call__(self, layer: Any, states: Tensor, *more: Any, **named: Any) -> Any:
        if not more and "attend" in named and self._serves(layer, states, named):
            return _whole(
                self.before, self.after, layer, states, named["position_embeddings"], named["attend"]
            )
        return type(layer).forward(layer, states, *more, **named)

    def _serves(self, layer: Any, states: Tensor, named: dict[str, Any]) -> bool:
        if self.before.compiled is None and self.after.compiled is None:
            return False
        if (number := layer.self_attn.layer_idx) not in self.alike:
            try:
                _compare(layer, states, named)
            except (ArithmeticError, AttributeError, RuntimeError, TypeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                for half in (self.before, self.after):
                    half.give_up(f"this version of transformers has another layer ({error})")
                return False
            self.alike.add(number)
        return True


@torch.no_grad()
def _compare(layer: Any, states: Tensor, named: dict[str, Any]) -> None:
    """On the last few tokens: what each hands to attention, and what it makes of the answer."""
    seen: list[list[Tensor]] = []
    asked = []

    def attend(
        layer: int, queries: Tensor, keys: Tensor, values: Tensor, window: Any, **options: Any
    ) -> Tensor:
        seen.append([queries, keys, values])
        asked.append((layer, window, options))
        return queries.transpose(1, 2)

    few = states[:1, -4:]
    cos, sin = (each[..., :1, -4:, :] for each in named["position_embeddings"])
    with same_draws(few):
        found = _whole(_before, _after, layer, few, (cos, sin), attend)
    with same_draws(few):
        plain = type(layer).forward(
            layer, few, **named | {"position_embeddings": (cos, sin), "attend": attend}
        )
    if asked[0] != asked[1]:
        raise ArithmeticError("its attention has other settings")
    require_close([found, *seen[0]], [plain, *seen[1]])
