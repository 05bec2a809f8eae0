"""The tools behind `vlm mcp`."""
