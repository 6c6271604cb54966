"""The server that `kvstore serve` runs: its ports, its tenants and its part in a cluster."""
