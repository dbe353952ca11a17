"""File readers, store import and export, public datasets and the simulator."""
