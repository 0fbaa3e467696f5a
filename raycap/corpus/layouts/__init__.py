"""Finds a corpus's splits, tables and images in folders, zips and Parquet files."""
