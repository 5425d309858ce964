"""Limits on a JSON text, checked before it is parsed: parsing takes up to thirty times a text's size in memory."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from layerwise.schema import Mismatch

_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = bytes((byte in b"[{") - (byte in b"]}") & 255 for byte in range(256))  # as int8, the change of depth


def check_json(pieces: Iterable[bytes], levels: int, entries: int | None = None) -> None:
    """Raises `Mismatch` for more than so many `levels` of nesting, or `entries` in one list.

    The text is UTF-8, cut anywhere into `pieces`. Whether it is valid JSON is left to the parser.
    """
    depth = 0
    unfinished = dict.fromkeys(range(1, levels + 1), b"")  # at each level, the last bracket and the commas since
    for marks in _marks(pieces):
        steps = np.frombuffer(marks.tobytes().translate(_STEPS), np.int8)
        depths = steps.cumsum(dtype=np.int32) + np.int32(depth)
        depth, deepest = int(depths[-1]), int(depths.max())
        if deepest > levels:
            raise Mismatch(f"is nested deeper than the limit of {levels} levels")
        if depth < 0:
            return  # the parser stops before this place
        if entries is None:
            continue
        depths = np.where(steps < 0, 0, depths).astype(np.int8)
        for level in range(1, deepest + 1):
            own = unfinished[level] + marks[depths == level].tobytes()
            if b"[" + b"," * entries in own:
                raise Mismatch(f"has a list over the limit of {entries:,} entries")
            unfinished[level] = own[start:] if (start := own.rfind(b"[")) > own.rfind(b"{") else b""


def _marks(pieces: Iterable[bytes]) -> Iterator[NDArray[np.uint8]]:
    """The brackets and commas that lie outside strings."""
    in_string, escape = False, b""
    for piece in pieces:
        if escape or b"\\" in piece:
            piece = (escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
            escape = b"\\" * piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(None, _OTHER_BYTES), np.uint8)
        if (quotes := marks == ord('"')).any():
            inside = np.logical_xor.accumulate(quotes) ^ in_string
            marks, in_string = marks[~(inside | quotes)], bool(inside[-1])
        elif in_string:
            continue
        if len(marks):
            yield marks
