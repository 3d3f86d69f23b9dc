"""Plain data: what probes measure and what the diagnosis concludes."""
