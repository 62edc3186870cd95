"""Raw text to a prepared folder: plan work units, run them on an engine, and commit.

A unit's shards depend only on its inputs and the settings. So any unit may be run again, anywhere, at any time.
"""
