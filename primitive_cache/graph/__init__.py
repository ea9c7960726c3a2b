"""Many operators as one plan, on the CPU. Nothing here knows a framework."""
