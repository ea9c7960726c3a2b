"""A bounded, thread-safe cache of any costly object. Nothing here knows an array."""
