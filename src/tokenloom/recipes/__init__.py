"""A recipe turns a block of records into tokenized documents."""
