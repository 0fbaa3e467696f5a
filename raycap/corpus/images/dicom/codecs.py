"""A pydicom plug-in for the compressions that Pillow lacks.

They are lossless and 12-bit JPEG, JPEG-LS, and JPEG 2000 of the high-throughput kind or in deep colour.
Of pydicom's own plug-ins for lossless JPEG, pylibjpeg's is under the GPL, and GDCM's can end the process on
a damaged file.
"""

from io import BytesIO
from typing import Any

from PIL import Image
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder

_LABEL = "raycap"
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_HTJ2K = (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
DECODER_DEPENDENCIES = dict.fromkeys(
    (*_JPEG, *uid.JPEGLSTransferSyntaxes, uid.JPEG2000Lossless, uid.JPEG2000, *_HTJ2K), ("imagecodecs",)
)


def plugins_for(data: Dataset) -> list[str]:
    """To try in turn. Always the same, so that the pixels do not depend on what else is installed."""
    syntax = data.file_meta.TransferSyntaxUID
    is_deep_colour = data.SamplesPerPixel > 1 and data.get("BitsStored", 8) > 8
    if syntax == uid.JPEGBaseline8Bit:
        return ["pillow"]
    if syntax in (uid.JPEG2000Lossless, uid.JPEG2000) and not is_deep_colour:
        # Pillow fails on some sound streams, such as a JP2 file that reorders its channels.
        return ["pillow", _LABEL]
    return [_LABEL if syntax in DECODER_DEPENDENCIES else ""]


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
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(source, out=out)
    else:
        # This decoder looks at `out` only after it has done its work.
        if Image.open(BytesIO(source), formats=("JPEG2000",)).size != (runner.columns, runner.rows):
            raise ValueError("The stream has another size than its file.")
        values = imagecodecs.jpeg2k_decode(source, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", 0)
    return bytes(values.astype(f"<u{runner.bits_allocated // 8}").tobytes())


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin(_LABEL, (__name__, decode_frame.__name__))
