"""The binary tensor layout, which REST bodies and gRPC raw contents share."""

import struct
from collections.abc import Iterable

import numpy as np

from ccformer.common.errors import UserError
from ccformer.common.jit import jit
from ccformer.features.arrays import Array

HEADER_LENGTH_FIELD = b"inference-header-content-length"
"""The HTTP header with the length of the JSON that precedes the binary tensors."""

_ELEMENT_LENGTH = struct.Struct("<I")
_DELIMITER = 0xFF  # This byte never occurs in UTF-8.


def split_body(body: bytes, header_length: bytes | None) -> tuple[bytes, bytes]:
    """Return the JSON header and the binary tensors of a request or response body."""
    if header_length is None:
        return body, b""
    if not (
        header_length.isdigit() and len(header_length) < 20 and int(header_length) <= len(body)
    ):
        raise UserError(
            f"Inference-Header-Content-Length must be an integer from 0 to the body's {len(body)}"
            " bytes"
        )
    return body[: int(header_length)], body[int(header_length) :]


def encode_bytes_tensor(elements: Iterable[bytes]) -> bytes:
    return b"".join([_ELEMENT_LENGTH.pack(len(element)) + element for element in elements])


def decode_bytes_tensor(data: bytes, element_count: int, field: str) -> list[str]:
    """Decode exactly `element_count` length-prefixed UTF-8 elements that fill `data`."""
    output = np.empty(len(data), np.uint8)
    size = _delimit_elements(np.frombuffer(data, np.uint8), element_count, output)
    if size < 0:
        raise UserError(
            f"The {len(data)} bytes of binary data are not {element_count} BYTES elements, each a"
            " 4-byte little-endian length followed by that many bytes",
            field,
        )
    # An element that contains the delimiter shifts one into the last part, which fails to decode.
    parts = output[:size].tobytes().split(bytes([_DELIMITER]), element_count)
    try:
        elements = list(map(bytes.decode, parts))
    except UnicodeDecodeError:
        raise UserError("An element is not valid UTF-8", field) from None
    return elements[:-1]


@jit
def _delimit_elements(data: Array, element_count: int, output: Array) -> int:
    """Copy each element and a delimiter to `output`. Return the size, or -1 for invalid lengths."""
    offset = size = 0
    for _ in range(element_count):
        if offset + 4 > len(data):
            return -1
        length = 0
        for index in range(4):
            length |= int(data[offset + index]) << (8 * index)
        offset += 4
        if offset + length > len(data):
            return -1
        for index in range(length):
            output[size + index] = data[offset + index]
        output[size + length] = _DELIMITER
        offset, size = offset + length, size + length + 1
    return size if offset == len(data) else -1
