"""The selection algorithms. ``base.Method`` is their interface, ``settings.METHODS`` their list."""
