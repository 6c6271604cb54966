"""What `kvstore route` itself costs, measured in front of an engine that takes no time."""
