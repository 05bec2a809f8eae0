"""Folders in which a NAS, an operating system or a photo program keeps thumbnails, snapshots and deleted files."""

import os

_NAMES = {
    *("@eadir", "#recycle", "#snapshot", "@tmp", "@sharesnap"),  # Synology
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),  # QNAP
    "~snapshot",  # NetApp
    *("$recycle.bin", "recycler", "system volume information"),  # Windows
    *("__macosx", "network trash folder", "temporary items"),  # macOS
    "lost+found",
}
# The previews of Lightroom, and the catalogues of Lightroom, Capture One and Apple's Photos.
_ENDINGS = (".lrdata", ".lrlibrary", ".cocatalog", ".photoslibrary")


def is_system_folder(name: str) -> bool:
    return (name := name.lower()) in _NAMES or name.endswith(_ENDINGS)


def system_folder_in(path: str) -> str | None:
    return next(filter(is_system_folder, path.replace(os.sep, "/").split("/")), None)
