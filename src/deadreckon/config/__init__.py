"""Settings as frozen dataclasses, the files that hold them, and the recipes that offer them."""
