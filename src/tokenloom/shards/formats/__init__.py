"""The file formats that tokens are stored in."""
