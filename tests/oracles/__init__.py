"""Unoptimized reference implementations of the tests and methods, independent of the package."""
