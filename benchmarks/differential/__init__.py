"""Runs generated training programs with and without the doctor, and compares all that they leave."""
