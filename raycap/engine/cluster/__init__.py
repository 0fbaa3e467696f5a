"""Starts, joins and watches a Ray cluster, and talks to its Jobs API."""
