"""Adapters for other libraries, each imported when its array type is first seen."""
