"""What can be known of a graph without its sizes."""
