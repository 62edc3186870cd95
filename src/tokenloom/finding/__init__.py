"""`find`: the documents that hold a phrase, a pattern or a run of ids."""
