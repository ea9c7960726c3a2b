"""What a policy does on a stream, with real primitives."""
