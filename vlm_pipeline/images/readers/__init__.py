"""The readers of each file format: JPEG, PNG and their like, TIFF, PDF and video."""
