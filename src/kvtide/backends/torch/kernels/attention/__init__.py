"""Ragged paged attention, in which the rows alone fix the order of every sum.

A softmax goes through runs of `Shape.run_rows`, starts afresh with each span, and the spans are joined in order. Runs
and spans count from row 0, and one that a query cannot see changes nothing. So a query's result is the same in any
tile, and however its rows are split. The compiler may not fuse a product with a sum, since it would do so by the tile.
"""
