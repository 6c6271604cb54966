"""A log of one JSON object a line."""

import json
import logging
import os
import sys
import threading
from datetime import UTC, datetime
from typing import Any

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_log = logging.getLogger("kvstore")


class JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON. A call's `extra` becomes further fields."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        fields |= {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def log_as_json() -> None:
    """Switches the log to JSON, including warnings and uncaught exceptions."""
    for handler in logging.root.handlers:
        handler.setFormatter(JsonFormatter())
    logging.captureWarnings(True)
    # gRPC's core writes plain text, as for each refused handshake. It reads this when it starts.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    sys.excepthook = _log_crash
    threading.excepthook = lambda crash: _log_crash(*crash[:3])


def _log_crash(*exception: Any) -> None:
    _log.critical("thread %s has failed", threading.current_thread().name, exc_info=exception)
