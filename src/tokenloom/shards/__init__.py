"""Token files, one module per format, behind one reader class. `docs/formats.md` has the layouts."""
