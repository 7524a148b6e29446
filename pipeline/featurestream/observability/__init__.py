"""The metrics catalogue, the Prometheus exporter and the logging configuration."""
