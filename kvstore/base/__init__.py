"""What several layers need. It imports nothing else of kvstore but `keys`."""
