"""What a lowered graph calls when it runs."""
