"""CSV, TSV and space-aligned text.

`dialect` and `layout` inspect a sample of the file. `tokenizer` then splits every block of text
into `records`, `row_filter` removes the rows that are not data, and `reader` builds the columns.
The xlsx reader uses the same steps, except for `dialect` and `tokenizer`.
"""
