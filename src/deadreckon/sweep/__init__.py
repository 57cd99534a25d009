"""Many runs from one command: seeds by a grid of settings, or trials that search ranges."""
