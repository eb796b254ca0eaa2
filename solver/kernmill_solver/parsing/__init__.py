"""Cells to typed values: type inference for training data, and conversion to a model's schema.

A reader returns a `RawTable`, and `build_table` turns it into a `Table`. `cells` gives the value of
a cell on every route: `column_parser` calls it for each distinct token of a column, and the reader
of JSON rows for each value. Only float literals bypass it, in bulk.
"""
