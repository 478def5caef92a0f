"""Files in an object store or on a web server.

The client library, obstore, hangs in a child that was forked after its first request. Trainers and our own workers
fork freely. So no process of theirs loads it: each starts a courier, a small program that makes its requests, and
talks to that over a socket. The courier also keeps requests in flight while its caller computes.
"""
