"""Permutation, interleaving and packing: integer arithmetic without I/O.

Golden tests pin every result of this package, because users' runs must repeat in later releases.
"""
