"""Where code runs: threads, the private event loop, executors and interpreters."""
