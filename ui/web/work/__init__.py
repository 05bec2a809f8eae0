"""What each tab keeps and does for a visitor. Nothing here knows Gradio."""
