"""Adapters for other libraries. Each module imports its library, so none is loaded until it is asked for."""
