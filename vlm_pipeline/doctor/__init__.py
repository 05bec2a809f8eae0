"""What `vlm doctor` looks at."""
