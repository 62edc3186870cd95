"""Chat templates, and where the assistant's turns lie in what they render."""
