"""Training jobs with planted faults and known cures, and the harness that scores the doctor on them."""
