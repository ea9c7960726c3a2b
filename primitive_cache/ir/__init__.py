"""What to compute, and on which strides. Nothing here knows a backend or a cache."""
