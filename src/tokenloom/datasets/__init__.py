"""The tree of datasets, and `load`, which builds it from paths and configs."""
