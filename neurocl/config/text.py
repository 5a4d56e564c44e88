"""Text as editors and spreadsheets save it."""

import codecs
import logging
from pathlib import Path

from charset_normalizer import from_bytes

from neurocl.errors import NeuroclError

log = logging.getLogger(__name__)

# UTF-32's marks come first because the little-endian one begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_CODE_PAGES = ["cp1250", "cp1251", "cp1253", "cp932", "euc_kr", "gb18030", "mac_roman"]


def _declared_encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside most letters.
    even, odd = raw[:4096:2], raw[1:4096:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    return None


def _code_page(raw: bytes) -> str:
    """Western European, unless the text has the long runs of high bytes that other scripts make."""
    sample = raw[:1_000_000]
    high = [byte > 127 for byte in sample]
    western = not any(map(all, zip(high, high[1:], high[2:], high[3:], strict=False)))
    if western and not set(sample) & {0x81, 0x8D, 0x8F, 0x90, 0x9D}:
        return "cp1252"
    guess = from_bytes(sample, cp_isolation=_OTHER_CODE_PAGES).best()
    return guess.encoding if guess else "latin-1"


def decode_text(raw: bytes, source: Path) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or a Windows code page, with `\\n` for every line end."""
    encoding = _declared_encoding(raw)
    if encoding is None and b"\0" in raw.rstrip(b"\0"):
        raise NeuroclError(f"{source} is not a text file. Save it as UTF-8 text.")
    try:
        try:
            text = raw.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            if encoding:
                raise
            encoding = _code_page(raw)
            text = raw.decode(encoding)
            log.warning(
                "%s is not UTF-8 and was read as %s. If letters look wrong, save it as UTF-8.", source, encoding
            )
    except UnicodeDecodeError as error:
        raise NeuroclError(f"{source} is not valid {encoding} at byte {error.start}. Save it as UTF-8.") from None
    return text.lstrip("\ufeff").rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
