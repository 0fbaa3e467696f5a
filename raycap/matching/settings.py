"""Names that job files use for image-text models."""

from typing import Literal

MatcherKind = Literal["auto", "medclip", "medimageinsight"]
