"""Framework events become phase marks here."""
