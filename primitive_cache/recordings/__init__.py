"""The file format of recordings, and warm starts from them."""
