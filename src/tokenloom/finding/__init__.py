"""`find`: the documents that hold a phrase."""
