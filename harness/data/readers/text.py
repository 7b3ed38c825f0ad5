"""Decompress a text file and convert it to UTF-8. A plain UTF-8 file is only memory-mapped."""

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pyarrow as pa

from harness.config.schema import DataSpec
from harness.data.messages import quote_value
from harness.data.table import TableOrigin, check_bytes
from harness.errors import InputError

# Unrestricted, chardet detects rare code pages for short Western files.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "euc-kr"),
)
_BLOCK_BYTES = 2**17
_NON_ASCII_WORD = re.compile(r"\w{0,20}[^\0-\x7f]\w{0,20}")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def read_utf8(
    path: Path, spec: DataSpec, origin: TableOrigin | None = None
) -> tuple[memoryview, str, tuple[str, ...]]:
    """Read a text file as UTF-8.

    Args:
        path: The file, which may be compressed.
        spec: Its `encoding`, if set, overrides detection.
        origin: For new rows, the training table, whose words decide between code pages.

    Returns:
        The UTF-8 bytes, the file's encoding, and a note if a code page was detected.
    """
    text = _read_decompressed(path)
    encoding, notes = _resolve_encoding(_get_excerpt(_iterate_blocks(text)), spec, origin)
    if encoding != "utf-8":
        try:
            text = memoryview(str(text, encoding).encode())
        except UnicodeError:
            raise build_encoding_error(encoding) from None
    return text[3:] if text[:3] == codecs.BOM_UTF8 else text, encoding, notes


def stream_utf8(
    path: Path, spec: DataSpec, origin: TableOrigin
) -> tuple[Iterator[bytes], tuple[str, ...]]:
    """Like `read_utf8`, but return an iterator of small pieces of the text, and the note."""
    blocks = (np.frombuffer(piece, np.uint8) for piece in _iterate_decompressed(path))
    encoding, notes = _resolve_encoding(_get_excerpt(blocks), spec, origin)

    def iterate_pieces() -> Iterator[bytes]:
        pieces = _iterate_decompressed(path)
        if encoding != "utf-8":
            pieces = map(str.encode, codecs.iterdecode(pieces, encoding))
        try:
            yield next(pieces, b"").removeprefix(codecs.BOM_UTF8)
            yield from pieces
        except UnicodeError:
            raise build_encoding_error(encoding) from None

    return iterate_pieces(), notes


def _resolve_encoding(
    excerpt: bytes, spec: DataSpec, origin: TableOrigin | None
) -> tuple[str, tuple[str, ...]]:
    if spec.encoding:
        return _normalize_encoding(spec.encoding), ()
    if (encoding := _detect_encoding(excerpt)).startswith("utf"):
        return encoding, ()
    if origin:
        encoding = _match_training_encoding(excerpt, origin, encoding)
    # Detection from a few words is often wrong, so the note shows one of them.
    match = _NON_ASCII_WORD.search(str(excerpt, encoding, "ignore"))
    example = f", as in {quote_value(match[0])}" if match else ""
    note = f"Read the text as {encoding}{example} (data.encoding sets another encoding)."
    return encoding, (note,)


def build_encoding_error(encoding: str) -> InputError:
    """Return the error for a file that cannot be decoded as `encoding`."""
    return InputError(
        f"The file is not text in {encoding}. Add data.encoding=NAME (such as cp1250), or "
        "save it as CSV in UTF-8."
    )


def iterate_lines(text: memoryview) -> Iterator[bytes]:
    """Yield each line of `text` with its LF, CRLF or CR."""
    return (match[0] for match in _LINE.finditer(text))


def count_character(text: memoryview, character: str) -> int:
    """Return how often the ASCII `character` occurs in `text`."""
    return sum(int(np.count_nonzero(block == ord(character))) for block in _iterate_blocks(text))


def _iterate_blocks(text: memoryview) -> Iterator[np.ndarray]:
    octets = np.frombuffer(text, np.uint8)
    return (octets[start : start + _BLOCK_BYTES] for start in range(0, len(text), _BLOCK_BYTES))


def _get_excerpt(blocks: Iterator[np.ndarray]) -> bytes:
    """Return two `blocks` from the first that is not ASCII, which may be late in the file."""
    head: list[np.ndarray] = []
    for block in blocks:
        if block.max() >= 128:
            return block.tobytes() + next(blocks, block[:0]).tobytes()
        if len(head) < 2:
            head.append(block)
    return b"".join(block.tobytes() for block in head)


def _detect_encoding(excerpt: bytes) -> str:
    match = chardet.detect(
        excerpt,
        max_bytes=2 * _BLOCK_BYTES,
        include_encodings=_ENCODINGS,
        compat_names=False,
    )["encoding"]
    if not match:
        raise build_encoding_error("a common encoding")
    return "utf-8" if match == "ascii" else _normalize_encoding(match)


def _match_training_encoding(excerpt: bytes, origin: TableOrigin, detected: str) -> str:
    """Return the code page that decodes the most words of `origin`; on a tie, its own."""
    encodings = [encoding for encoding in (origin.encoding, detected, *_ENCODINGS[1:]) if encoding]

    def count_known_words(encoding: str) -> int:
        try:
            decoded = codecs.getincrementaldecoder(encoding)().decode(excerpt)
        except UnicodeError:
            return -1
        return sum(word in decoded for word in origin.non_ascii_tokens)

    return max(
        (encoding for encoding in encodings if not encoding.startswith("utf")),
        key=count_known_words,
    )


def _normalize_encoding(encoding: str) -> str:
    try:
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError:
        raise InputError(
            f"Unknown encoding {encoding!r} in data.encoding. Try utf-8, utf-16 or cp1252."
        ) from None


def _iterate_decompressed(path: Path) -> Iterator[bytes]:
    with _OPENERS.get(path.suffix.lower(), partial(open, mode="rb"))(path) as file:
        while block := file.read(_BLOCK_BYTES):  # a read allocates the full requested size
            yield block


def _read_decompressed(path: Path) -> memoryview:
    if path.suffix.lower() in _OPENERS:
        content = bytearray()
        for block in _iterate_decompressed(path):
            content += block
            check_bytes(len(content))
        return memoryview(content)
    if not path.stat().st_size:
        return memoryview(b"")
    with pa.memory_map(str(path)) as file:
        return memoryview(file.read_buffer()).cast("B")


def _open_only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise InputError(f"The archive holds {len(names)} files. Extract the one to read.")
        return archive.open(names[0])


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_only_member,
}
