"""Pure functions from measurements to a report: no torch, no I/O, no clock."""
