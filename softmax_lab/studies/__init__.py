"""Many runs at once: sweeps, reports and the head benchmark."""
