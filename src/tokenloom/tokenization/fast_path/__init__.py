"""gigatoken, and the guards that keep its ids equal to the reference's."""

SEPARATOR = "\uffff"  # a noncharacter. As an added token, it makes gigatoken start afresh


class Unsupported(Exception):
    """Why the reference has to run."""
