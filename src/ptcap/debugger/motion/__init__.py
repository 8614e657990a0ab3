"""Where each thread is in its trace, and how it comes to the next stop."""
