"""One tenant's blocks: the memory tier, the tiers below it, and the traffic between them."""
