"""Tables of input shapes, and the networks or functions that turn them into lookups."""
