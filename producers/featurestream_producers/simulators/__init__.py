"""Seeded record generators with known causes, for trying and testing ``ingest``."""
