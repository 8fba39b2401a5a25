"""The run layer: what a run is asked to do, and the driver that trains, stores and tests it."""
