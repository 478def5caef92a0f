"""The program that makes one process's requests. It imports obstore and the standard library, and no numpy."""
