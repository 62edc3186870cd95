"""`rebuild`: the recorded steps of a selection, run again."""
