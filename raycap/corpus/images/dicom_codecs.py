"""A pydicom plug-in for the compressions that Pillow lacks: lossless and 12-bit JPEG, and JPEG-LS.

Of pydicom's own plug-ins for lossless JPEG, pylibjpeg's is under the GPL, and GDCM's can end the process on
a damaged file.
"""

from typing import Any

from pydicom import uid
from pydicom.pixels import get_decoder

_LABEL = "raycap"
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
DECODER_DEPENDENCIES = dict.fromkeys((*_JPEG, *uid.JPEGLSTransferSyntaxes), ("imagecodecs",))
_PILLOW = (uid.JPEGBaseline8Bit, uid.JPEG2000Lossless, uid.JPEG2000)


def plugin_for(syntax: str) -> str:
    """Always the same one, so that the pixels do not depend on what else is installed."""
    return _LABEL if syntax in DECODER_DEPENDENCIES else "pillow" if syntax in _PILLOW else ""


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(source: bytes, runner: Any) -> bytes:
    import imagecodecs

    # A stream that claims more pixels than its file does finds no room in `out`, and fails.
    out: Any = bytearray(runner.rows * runner.columns * runner.samples_per_pixel * 2)
    if runner.transfer_syntax in _JPEG:
        # The same space on both sides leaves the colours as stored, for pydicom to convert.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space, out=out)
    else:
        values = imagecodecs.jpegls_decode(source, out=out)
    runner.set_option("planar_configuration", 0)
    return bytes(values.astype(f"<u{runner.bits_allocated // 8}").tobytes())


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin(_LABEL, (__name__, decode_frame.__name__))
