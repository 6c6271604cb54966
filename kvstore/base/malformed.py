"""What Python raises when another program's JSON or text is not of the shape that we read."""

MALFORMED = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError
