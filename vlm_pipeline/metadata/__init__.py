"""What photos say of themselves: captions and keywords in XMP, IPTC and EXIF."""
