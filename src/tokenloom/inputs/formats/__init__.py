"""The file formats that text is read from."""
