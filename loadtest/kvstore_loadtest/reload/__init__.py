"""`kvstore loadtest`: recompute against reload from each tier, as a report."""

from kvstore.base.extras import require_extra

require_extra("loadtest", "requests", "jinja2", "matplotlib")
