"""Reading small text files, however an editor or a shell saved them."""

import os
from json import detect_encoding

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.paths import expand_home

MAX_TEXT_FILE_BYTES = 8 * 2**20


def as_typed(argument: str) -> str:
    """The bytes of an argument that the locale could not decode, read as UTF-8."""
    try:
        return argument.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")
    except UnicodeError:  # half a surrogate pair that stands for no byte
        return argument


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and with "\\n" for line ends."""
    try:
        with expand_home(path).open("rb") as file:
            data = file.read(MAX_TEXT_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the path.") from error
    if len(data) > MAX_TEXT_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_TEXT_FILE_BYTES // 2**20} MiB. Give a shorter file.")
    try:
        text = data.decode(detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not Unicode text (see line {line}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, so it is not text. Give a text file saved as UTF-8.")
    text = text.lstrip("\ufeff").removesuffix("\x1a")  # the latter ends files joined by Windows' `copy`
    return text.replace("\r\n", "\n").replace("\r", "\n")
