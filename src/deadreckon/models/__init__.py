"""Network pieces that agents share, and tools that work on any module."""
