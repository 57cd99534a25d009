"""Lifelong imitation: tasks learned one after another from demonstrations."""
