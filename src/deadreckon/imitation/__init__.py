"""The one stack of the agents that learn from demonstrations.

corpus -> examples -> Cloning.update trains a ChunkPolicy: inputs, an encoder, and a head.
"""
