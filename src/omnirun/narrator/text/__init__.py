"""Turns written text into lines to speak: Markdown, tags, paragraphs, sentences and lexicons."""
