"""`kvstore forecast`: the hit rate that a running tier would have at other sizes."""
