"""What a run asks about each item."""
