"""What `search` and `duplicates` share."""

from typing import Annotated

import typer

Embedded = Annotated[str, typer.Argument(metavar="DIR", help="The folder that `raycap embed` wrote.")]
Page = Annotated[str | None, typer.Option(metavar="FILE.html", help="Also write a page of the images.")]
Moved = Annotated[str | None, typer.Option("--data", help="For the page: the images, if they have moved.")]
