"""Each probe measures one source and knows nothing of frameworks or rules."""
