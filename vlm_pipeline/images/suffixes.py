"""File name endings, in lower case, by which a folder run chooses files. Readers go by content instead."""

RAW_SUFFIXES = frozenset(
    {".3fr", ".arq", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".k25", ".kdc", ".mef"}
    | {".mos", ".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw"}
)
# Files that hold a single picture, RAW included.
PHOTO_SUFFIXES = RAW_SUFFIXES | (
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp"}
    | {".heic", ".heif", ".hif", ".avif", ".jxl", ".svg", ".svgz"}
)
# Files that may hold several pages.
DOCUMENT_SUFFIXES = frozenset({".pdf", ".tif", ".tiff"})
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"}
)
# What a camera saves beside a RAW file.
CAMERA_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".heic", ".heif", ".hif"})


def split_name(name: str) -> tuple[str, str]:
    """Stem and suffix, in lower case."""
    stem, dot, suffix = name.lower().rpartition(".")
    return (stem, dot + suffix) if stem else (dot + suffix, "")
