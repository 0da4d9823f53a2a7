"""Scoring whole data sets. It needs the `bulk` extra, so nothing imports it until it is used.

`planning` cuts the `sources` into chunks. For each, `chunks` has `datasets` read its rows and
`scoring` send them, and writes one of the output's `parts`.
"""
