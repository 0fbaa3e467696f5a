"""How much a server takes on."""

from pydantic import Field

from raycap.settings import Settings


class Limits(Settings):
    replicas: int = Field(ge=1)
    """The copies of the model."""
    batch_size: int = Field(ge=1)
    """The most images that a replica is given at once."""
    queue: int = Field(ge=1)
    """The most images that are waiting or are being computed."""
    max_upload_mb: float = Field(gt=0)
    """The largest request, in MiB."""

    @property
    def upload_bytes(self) -> int:
        return int(self.max_upload_mb * 2**20)

    @property
    def queue_bytes(self) -> int:
        """The most that all requests in the server may have together."""
        return max(2**31, 4 * self.upload_bytes)
