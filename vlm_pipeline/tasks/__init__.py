"""What can be done to an item: caption it, extract its fields, read it, or index it for search."""
