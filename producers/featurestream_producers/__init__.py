"""Producers for the `features` topic: table replay, and windows over sensor readings and logs."""
