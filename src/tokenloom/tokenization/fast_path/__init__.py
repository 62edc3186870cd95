"""gigatoken, and the guards that keep its ids equal to the reference's."""
