"""A step, a loss and a reward of your own. `own-code.yaml` uses all three."""

from raycap.steps.core import Batch, Captions, RowStep


class FirstWords(RowStep):
    """Cuts each caption short."""

    yields = "captions"

    drafts: Captions
    words: int = 12

    def compute(self, batch: Batch):
        return [[" ".join(text.split()[: self.words]) for text in row] for row in batch["drafts"]]


def focal(logits, gold):
    """Counts the concepts that the tagger already gets right for less."""
    log_right = -(logits * (1 - 2 * gold)).logaddexp(logits.new_zeros(()))
    return -((1 - log_right.exp()) ** 2) * log_right


def same_side(predictions, references):
    """1 where a caption names the same of left and right as the gold one."""
    sides = [
        {"left", "right"} & set(text.lower().replace(".", " ").split()) for text in predictions + references
    ]
    return [float(own == true) for own, true in zip(sides, sides[len(predictions) :], strict=False)]
