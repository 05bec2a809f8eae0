"""The model store, conversion and model families."""
