"""A page as HTML, Markdown, CSV and a terminal summary."""
