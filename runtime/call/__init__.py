"""From a Python call's arguments to its launches."""
