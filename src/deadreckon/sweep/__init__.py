"""Many runs from one command: seeds by a grid of settings, on this machine or a cluster."""
