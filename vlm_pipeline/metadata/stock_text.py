"""Tells what a camera or a program put in a caption field from what a person wrote there."""

import re

_MAKERS = (
    "olympus|sony|minolta|konica|kodak|samsung|sanyo|pentax|ricoh|casio|fujifilm|nikon|canon|panasonic|vivitar|ge"
    "|benq|hp|lg|om"
)
_STOCK = re.compile(
    "|".join(
        (
            rf"(({_MAKERS}) )*(digital (still )?camera|dsc|digital image|camera pictures)",
            r"samsung( csc)?|samsung techwin.*|<(samsung|digimax|kenox|vluu) .*>",
            r"default|dcf \d\.\d|[a-z]+-[a-z]*\d\w* image",
            r"exif_?jpeg\w*|jpeg|dcim[\\/].*|(dsc|img|dji|gopr|pict)_?\d+(\.\w+)?",
            r"dav|sdr|hdr|mde|cof|ptr|btf|bty|nor|rhdr|rbt|fbt|oznor|ozedf|smart|mediatek camera application",
            r"created with (the )?gimp|lead technologies inc.*|intel\(r\) .*jpeg library.*|screenshot|user comments?",
            r"[\s\-_.*?]*",
        )
    ),
    re.IGNORECASE,
)
_SETTINGS = re.compile(r"[=_{<\\]|:.*[;:]|^[a-z]+:|^\S*\d\S*$|^[\x00-\x7f]{0,3}$", re.DOTALL)


def is_stock_text(text: str) -> bool:
    """Whether this is a camera's or a program's fixed text, such as OLYMPUS DIGITAL CAMERA."""
    return bool(_STOCK.fullmatch(" ".join(text.split())))


def is_settings_dump(comment: str) -> bool:
    """Whether a user comment is data. Phones keep their filter and scene settings in that field."""
    return bool(_SETTINGS.search(comment))
