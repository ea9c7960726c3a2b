"""Run a command under a few settings, and find the one that cures its memory."""
