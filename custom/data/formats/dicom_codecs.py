"""Decode DICOM pixels with imagecodecs: permissively licensed, fast, and it raises where GDCM aborts."""

from itertools import islice
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, uid

PLUGIN = "imagecodecs"
LOSSLESS_HTJ2K = ("1.2.840.10008.1.2.4.201", "1.2.840.10008.1.2.4.202")
CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys([uid.JPEG2000Lossless, uid.JPEG2000, *map(uid.UID, LOSSLESS_HTJ2K)], "jpeg2k_decode"),
}
DECODER_DEPENDENCIES = dict.fromkeys(CODECS, (PLUGIN,))
TAKES_PLUGINS = int(pydicom.__version_info__[0]) >= 3  # MONAI Label needs pydicom 2


def stored_values(dataset: Dataset, number: int) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    if TAKES_PLUGINS:
        return pydicom.pixels.pixel_array(dataset, index=number, decoding_plugin=PLUGIN if syntax in CODECS else "")
    if syntax in CODECS:
        frames = pydicom.encaps.generate_pixel_data_frame(dataset.PixelData, dataset.get("NumberOfFrames"))
        stream = next(islice(frames, number, None))
        signed = (
            CODECS[syntax] == "jpeg2k_decode"
            and pydicom.pixel_data_handlers.util.get_j2k_parameters(stream)["is_signed"]
        )
        pixels = _decode(stream, syntax, (dataset.Rows, dataset.Columns), signed)
    else:
        pixels = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)[number]
    unused = 8 * pixels.itemsize - dataset.BitsStored  # shifting out the unused bits also extends the sign
    return pixels.astype(f"{'ui'[dataset.PixelRepresentation]}{pixels.itemsize}") << unused >> unused


def is_available(syntax: str) -> bool:
    return syntax in CODECS


def decode_frame(source: bytes, runner: Any) -> bytes:
    signed = runner.transfer_syntax in uid.JPEG2000TransferSyntaxes and runner.get_option("j2k_is_signed")
    return _decode(source, runner.transfer_syntax, (runner.rows, runner.columns), signed).tobytes()


def _decode(stream: bytes, syntax: uid.UID, shape: tuple[int, int], signed: bool) -> np.ndarray:
    # A fixed output keeps a code stream from claiming more pixels than the checked header did.
    pixels = np.empty(shape, np.int16 if signed else np.uint16)
    getattr(imagecodecs, CODECS[syntax])(stream, out=pixels)
    return pixels


for _syntax in CODECS if TAKES_PLUGINS else ():
    pydicom.pixels.get_decoder(_syntax).add_plugin(PLUGIN, (__name__, "decode_frame"))
