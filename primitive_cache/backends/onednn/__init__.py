"""oneDNN on NumPy arrays, through ctypes."""
