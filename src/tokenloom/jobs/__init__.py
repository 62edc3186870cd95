"""Work that writes a folder, in units that can run anywhere and be run again after a kill."""
