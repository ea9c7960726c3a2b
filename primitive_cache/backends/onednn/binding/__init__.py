"""libdnnl through ctypes, in oneDNN's own terms."""
