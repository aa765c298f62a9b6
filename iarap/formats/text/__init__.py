"""Bulk parsing and in-place editing of the numbers in text files."""
