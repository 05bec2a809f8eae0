"""Paths, text files, atomic writes and caches on disk."""
