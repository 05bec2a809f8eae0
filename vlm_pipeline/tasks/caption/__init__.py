"""Captions, tags and keywords for pictures."""
