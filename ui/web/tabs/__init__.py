"""The Gradio components and events of each tab."""
