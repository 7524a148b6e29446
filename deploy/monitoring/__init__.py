"""Generators of the Grafana dashboard and the Prometheus alert rules."""
