"""Downloaded and converted models, and saved combinations."""
