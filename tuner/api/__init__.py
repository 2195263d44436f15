"""tune as a library. Nothing here imports torch: each job runs in a process of its own."""
