"""What a policy would do on a stream, without running a kernel."""
