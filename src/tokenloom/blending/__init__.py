"""`discover` writes a blend, and `plan` says what a run draws from one."""
