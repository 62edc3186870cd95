"""Speed beside the peers, on real text. `make bench` runs them all."""
