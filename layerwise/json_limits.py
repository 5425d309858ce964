"""Limits on a JSON text, checked before it is parsed: parsing takes up to thirty times a text's size in memory."""

import codecs
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from layerwise.schema import Mismatch

PIECE_BYTES = 2**18

_MOST_MEMBERS = 100
_MARKS = b'"[]{},'
_OTHER_BYTES = bytes(set(range(256)) - set(_MARKS))
_IS_MARK = bytes(byte in _MARKS for byte in range(256))
_STEPS = bytes((byte in b"[{") - (byte in b"]}") & 255 for byte in range(256))  # as int8, the change of depth
_OPENING = re.compile(rb"\s*+[\[{]")
_KEY = re.compile(rb'\s*+"(\w{1,100})"\s*+:')


def pieces_of(data: bytes | bytearray | memoryview) -> Iterator[bytes]:
    return (bytes(data[start : start + PIECE_BYTES]) for start in range(0, len(data), PIECE_BYTES))


def checked_members(data: bytes, levels: int, entries: int) -> dict[str, memoryview]:
    """`check_json` for a file's bytes. Returns the unparsed values of the outermost object's first members."""
    text = bytearray()  # in UTF-8: as a `str` it could take four times the file's size
    for piece in codecs.iterdecode(pieces_of(data), json.detect_encoding(data), "ignore"):
        text += piece.encode()
    cuts = check_json(pieces_of(text), levels, entries) if _OPENING.match(text) else []
    keys = ((_KEY.match(text, start + 1, stop), stop) for start, stop in itertools.pairwise(cuts))
    return {key[1].decode(): memoryview(text)[key.end() : stop] for key, stop in keys if key}


def check_json(pieces: Iterable[bytes], levels: int, entries: int | None = None) -> list[int]:
    """Raises `Mismatch` for more than so many `levels` of nesting, or `entries` in one list.

    Returns the offsets of the outermost object's braces and first commas.
    The text is UTF-8, cut anywhere into `pieces`. Whether it is valid JSON is left to the parser.
    """
    depth = 0
    cuts: list[int] = []
    unfinished = dict.fromkeys(range(1, levels + 1), b"")  # at each level, the last bracket and the commas since
    for marks, offsets in _marks(pieces):
        steps = np.frombuffer(marks.tobytes().translate(_STEPS), np.int8)
        depths = steps.cumsum(dtype=np.int32) + np.int32(depth)
        depth, deepest = int(depths[-1]), int(depths.max())
        if deepest > levels:
            raise Mismatch(f"is nested deeper than the limit of {levels} levels")
        if depth < 0:
            break  # the parser stops before this place
        if len(cuts) < _MOST_MEMBERS and (outer := depths == (steps >= 0)).any():
            cuts += offsets()[outer][:_MOST_MEMBERS].tolist()
        if entries is None:
            continue
        depths = np.where(steps < 0, 0, depths).astype(np.int8)
        for level in range(1, deepest + 1):
            own = unfinished[level] + marks[depths == level].tobytes()
            if b"[" + b"," * entries in own:
                raise Mismatch(f"has a list over the limit of {entries:,} entries")
            unfinished[level] = own[start:] if (start := own.rfind(b"[")) > own.rfind(b"{") else b""
    return cuts


def _marks(pieces: Iterable[bytes]) -> Iterator[tuple[NDArray[np.uint8], Callable[[], NDArray[np.intp]]]]:
    """For each piece, the brackets and commas that lie outside strings, and a function that finds their offsets."""
    in_string, escape, stop = False, b"", 0
    for piece in pieces:
        stop += len(piece)
        if escape or b"\\" in piece:
            piece = (escape + piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")
            escape = b"\\" * piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(None, _OTHER_BYTES), np.uint8)
        outside: NDArray[np.bool_] | slice = slice(0 if in_string else None)
        if (quotes := marks == ord('"')).any():
            inside = np.logical_xor.accumulate(quotes) ^ in_string
            outside, in_string = ~(inside | quotes), bool(inside[-1])
        if len(marks := marks[outside]):
            yield marks, partial(_offsets, piece, stop - len(piece), outside)


def _offsets(piece: bytes, start: int, chosen: NDArray[np.bool_] | slice) -> NDArray[np.intp]:
    return start + np.flatnonzero(np.frombuffer(piece.translate(_IS_MARK), np.bool_))[chosen]
