"""Turns sensor readings, log lines and delayed labels into windows of candidate features.

sources → formats → watermark → buffer → scheduler (labels, features) → one job run per window
"""

from featurestream_producers.ingest.rebuilding import rebuild

__all__ = ["rebuild"]
