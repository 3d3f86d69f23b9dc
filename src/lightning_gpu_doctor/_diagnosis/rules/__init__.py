"""The rules, by subject. Each takes the case and what more specific rules have found in it."""
