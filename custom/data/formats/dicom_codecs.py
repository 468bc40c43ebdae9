"""A pydicom decoder plug-in on imagecodecs: permissively licensed, fast, and it raises where GDCM aborts."""

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN = "imagecodecs"
CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys([uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL], "jpeg2k_decode"),
}
DECODER_DEPENDENCIES = dict.fromkeys(CODECS, (PLUGIN,))


def is_available(syntax: str) -> bool:
    return syntax in CODECS


def decode_frame(source: bytes, runner: DecodeRunner) -> bytes:
    # A fixed output keeps a code stream from claiming more pixels than the checked header did.
    signed = runner.transfer_syntax in uid.JPEG2000TransferSyntaxes and runner.get_option("j2k_is_signed")
    pixels = np.empty((runner.rows, runner.columns), np.int16 if signed else np.uint16)
    getattr(imagecodecs, CODECS[runner.transfer_syntax])(source, out=pixels)
    return pixels.tobytes()


for _syntax in CODECS:
    get_decoder(_syntax).add_plugin(PLUGIN, (__name__, "decode_frame"))
