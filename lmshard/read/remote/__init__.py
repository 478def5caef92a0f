"""Read a dataset at a URL. The order is known in advance, so just the ranges that the next steps need are fetched.

Fetching ahead only saves time: whatever was not expected is fetched when it is read.
"""
