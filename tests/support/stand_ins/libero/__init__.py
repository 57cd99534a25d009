"""Stands in for LIBERO, whose assets are a separate download. It has only the calls we make."""
