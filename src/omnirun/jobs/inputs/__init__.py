"""Reads a job's input, from a file or a pipe, as items. Start at `items.py`.

`formats` picks a `Source`, which yields rows of named values. The sources are in `lists`, `tables`, `workbooks` and
`parquet`. `columns` decides which names are request fields, `aliases` knows the server's names for those, and `cells`
gives each value its field's type.
"""
