"""The agent families, and the catalogue that names them."""
