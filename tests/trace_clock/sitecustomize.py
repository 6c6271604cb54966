"""Makes a shard's eviction policy read its time from the file that `TRACE_CLOCK` names."""

import os
from functools import partialmethod

import numpy as np

from kvstore.eviction.hit_density import HitDensityPolicy

now_s = np.memmap(os.environ["TRACE_CLOCK"], np.float64, "r")
HitDensityPolicy.__init__ = partialmethod(HitDensityPolicy.__init__, clock=now_s.item)
