"""Notice changes to weights, keep their packed copies, and move them between memory and files."""
