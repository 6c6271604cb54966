"""The disk tier: a log of segments on each drive."""
