"""The process that a run lives in: devices, random streams, ranks, and the data between them."""
