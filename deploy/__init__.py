"""Deployment files for the service. They are not part of the installed package."""
