"""Finding photos: the index, its queries, and keywords from a vocabulary."""
