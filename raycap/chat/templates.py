"""Lays out a conversation by a model's own chat template."""

import json
from typing import Any

from raycap.thoughts import MARKS, left_open

# They stand for any prompt and any answer while a template is looked at.
ASKED, ANSWERED = "Asked", "Answered"


def conversation(processor: Any, prompt: str = ASKED, images: int = 0, answer: str | None = None) -> str:
    """Without an `answer`, it ends where the model begins one. A text model's processor is its tokenizer."""
    sees = hasattr(processor, "image_processor")

    def turn(role: str, text: str, images: int) -> dict[str, Any]:
        parts = [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]
        return {"role": role, "content": parts if sees else text}

    turns = [turn("user", prompt, images), *([turn("assistant", answer, 0)] if answer else [])]
    return str(processor.apply_chat_template(turns, add_generation_prompt=not answer, tokenize=False))


def lead_of(processor: Any) -> str:
    """What an image-text model's template puts between the prompt and the answer, such as a space."""
    asking = conversation(processor, images=1)
    before = conversation(processor, images=1, answer=ANSWERED).rpartition(ANSWERED)[0]
    return before.removeprefix(asking) if before.startswith(asking) else ""


def thought_before_answers(processor: Any) -> str:
    """What must follow the prompt so that no thought is still to come. Empty for most templates."""
    if any(marks.closer in (lead := lead_of(processor)) for marks in MARKS):
        return lead
    opened = left_open(conversation(processor, images=1))
    return opened.closing if opened else ""


def answer_without_thinking(processor: Any) -> None:
    """Ends each prompt with an empty thought. It is in the template, so that an export has it too."""
    if thought := thought_before_answers(processor):
        more = f"{{{{ {json.dumps(thought)} if add_generation_prompt else '' }}}}"
        template = processor.chat_template
        template = template["default"] if isinstance(template, dict) else template
        # Jinja drops a template's last line break.
        processor.chat_template = template.removesuffix("\n") + more
