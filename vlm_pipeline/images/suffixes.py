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
