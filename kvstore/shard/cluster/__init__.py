"""Several shards as one tier: who they are, which holds what, and moving blocks between them."""
