"""Many runs at once: their table, and the TensorBoard tab."""
