"""The decoder's own operators for x86-64 with AVX2 or AVX-512. docs/engine.md gives the method."""
