"""Streams of lookups: bundled, synthetic, read from a file or captured from a program."""
