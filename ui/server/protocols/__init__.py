"""Each client protocol's requests and replies."""
