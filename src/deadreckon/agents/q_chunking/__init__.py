"""Practice for an imitation policy: a critic of chunks picks the best of its samples."""
