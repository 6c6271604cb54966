"""The backing tier: segments in a shared folder or a bucket, which any shard can read."""
