"""Scoring whole data sets. It needs the `bulk` extra, so nothing imports it until it is used."""
