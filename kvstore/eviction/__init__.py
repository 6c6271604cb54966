"""Eviction policies. They are bookkeeping only: they touch no bytes, do no I/O and read no clock.

`policy` has the contract. `lru` and `hit_density` are the two policies, and the other modules are
parts of `hit_density`.
"""
