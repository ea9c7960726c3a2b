"""Backends turn a descriptor into a plan that runs on one kind of array. They know no cache."""
