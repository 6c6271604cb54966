"""Routing that knows what the tier holds: our `proxy`, `kv_events`, and a `dynamo` bridge."""
