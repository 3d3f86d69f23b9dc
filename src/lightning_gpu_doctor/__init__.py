"""Tells you why your PyTorch training leaves the GPU idle, and what to change."""
