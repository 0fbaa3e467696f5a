"""A job's `report` block."""

from pydantic import Field

from raycap.settings import Settings


class Report(Settings):
    """What report.html holds. No fingerprint depends on it."""

    shareable: bool = False
    """Leave out every image, ID and caption, so that the page can be shown outside a hospital."""
    images: int = Field(400, ge=0, le=10_000)
    """The most images that get a picture. The others have only their texts and scores."""
