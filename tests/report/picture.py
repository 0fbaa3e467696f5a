"""Makes the README's picture: `python -m tests.report.picture runs/demo/report.html docs/report.png`."""

import sys
from io import BytesIO
from pathlib import Path

from PIL import Image

from tests.report.browser import browser_page

WIDTH, HEIGHT, GAP = 1120, 1090, 12
MAX_BYTES = 300_000


def main(report, target):
    with browser_page(viewport={"width": WIDTH, "height": HEIGHT}) as page:
        page.goto(Path(report).resolve().as_uri())
        if not page.locator("#synthetic").count():
            sys.exit("The picture may show phantoms only. Give it the report of `raycap demo`.")
        top = page.screenshot()
        page.add_style_tag(
            content=".listing tr:nth-child(n + 4), .listing > :is(p, button) { display: none }"
        )
        page.select_option("[name=order]", "low captions")
        page.click("nav >> text=Caption errors")
        rest = page.screenshot()
    picture = Image.new("RGB", (2 * WIDTH + GAP, HEIGHT), "#e1e5ea")
    for column, shot in enumerate((top, rest)):
        picture.paste(Image.open(BytesIO(shot)), (column * (WIDTH + GAP), 0))
    content = BytesIO()
    picture.quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE).save(
        content, "PNG", optimize=True
    )
    if content.tell() > MAX_BYTES:
        sys.exit(f"The picture has {content.tell():,} bytes, and may have {MAX_BYTES:,}.")
    Path(target).write_bytes(content.getvalue())


if __name__ == "__main__":
    main(*sys.argv[1:])
