"""The captions of a video's scenes as SubRip (.srt) or WebVTT (.vtt) cues."""

import html
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.text import read_text
from vlm_pipeline.tasks.base import Row

SUBTITLE_SUFFIXES = (".srt", ".vtt")

# SubRip has no escapes, and a blank line ends a cue in both formats. This invisible character keeps text from being
# taken for a tag, a time or the cue's end.
_JOINER = "\u2060"
_SUBRIP_MARKUP = re.compile(r"(?<=[<{\\])|(?<=--)(?=>)")
_TIME = r"(?:(\d+):)?(\d\d):(\d\d[.,]\d+)"
_CUE = re.compile(rf"^ *{_TIME} *--> *{_TIME}.*((?:\n.*\S.*)*)", re.MULTILINE)
_LIKE_TIMES = re.compile(r"^ *\d+:[\d:.,]+ *-+>", re.MULTILINE)


def subrip(rows: Iterable[Row]) -> str:
    """Return a cue for each row that has a caption."""
    captioned = (row for row in rows if "caption" in row)
    return "".join(
        f"{number}\n{_cue(row, ',', lambda text: _SUBRIP_MARKUP.sub(_JOINER, text))}"
        for number, row in enumerate(captioned, 1)
    )


def write_srt(rows: Callable[[], Iterator[Row]], file: BinaryIO) -> None:
    file.write(subrip(rows()).encode("utf-8", "backslashreplace"))


def write_vtt(rows: Callable[[], Iterator[Row]], file: BinaryIO) -> None:
    cues = (_cue(row, ".", lambda text: html.escape(text, quote=False)) for row in rows() if "caption" in row)
    file.write("".join(("WEBVTT\n\n", *cues)).encode("utf-8", "backslashreplace"))


def read_srt(path: Path) -> Iterator[Row]:
    """Yield each cue's `start`, `end` and `caption`."""
    text = "\n".join(read_text(path).splitlines())
    cues = _CUE.findall(text)
    if not cues or len(cues) != len(_LIKE_TIMES.findall(text)):
        raise InputError("it has no cues, or one that lacks readable times or a blank line before it")
    for cue in cues:
        yield {"start": _seconds(*cue[:3]), "end": _seconds(*cue[3:6]), "caption": cue[6][1:].replace(_JOINER, "")}


def read_vtt(path: Path) -> Iterator[Row]:
    return (cue | {"caption": html.unescape(cue["caption"])} for cue in read_srt(path))


def _cue(row: Row, decimal_mark: str, escape: Callable[[str], str]) -> str:
    times = " --> ".join(_timestamp(row[name]).replace(".", decimal_mark) for name in ("start", "end"))
    lines = escape(str(row["caption"] or "")).strip().splitlines() or [""]
    return "\n".join((times, *(line if line.strip() else line + _JOINER for line in lines), "\n"))


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _seconds(hours: str, minutes: str, seconds: str) -> float:
    return round(3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", ".")), 3)
