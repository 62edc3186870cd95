"""Where work units run: on this machine's threads, on Ray, or shared out among parts."""
