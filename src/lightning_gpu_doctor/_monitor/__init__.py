"""The life cycle of one watched run: threads, failure guard and delivery."""
