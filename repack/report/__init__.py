"""Results, and their forms: terminal, JSON, Markdown and HTML."""
