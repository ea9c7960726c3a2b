"""NVRTC kernels and cuBLAS on CuPy arrays."""
