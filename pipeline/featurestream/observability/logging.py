"""Structured logging: JSON Lines on standard error."""

import json
import logging
import threading
from datetime import UTC, datetime
from typing import override

STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "data"}
# These log every step of a rebalance and every retry, which is useful only for debugging.
VERBOSE_LOGGERS = (
    *("faust", "mode", "aiokafka", "librdkafka", "asyncio"),
    "featurestream.worker.faust_adapter",
)


class JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in STANDARD_FIELDS},
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def configure_logging(level_name: str) -> None:
    """Configure the process's loggers, warnings and thread exception hook."""
    level = logging.getLevelNamesMapping()[level_name.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=max(logging.WARNING, level), handlers=[handler], force=True)
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_exception
    logging.getLogger("featurestream").setLevel(level)
    # At DEBUG, the libraries would log record contents and credentials.
    library_level = logging.INFO if level == logging.DEBUG else logging.CRITICAL + 1
    for name in VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(library_level)


def _log_thread_exception(arguments: threading.ExceptHookArgs) -> None:
    logging.getLogger(__name__).error("uncaught exception in thread", exc_info=arguments.exc_value)
