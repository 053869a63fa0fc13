"""Before a job runs: what the compiler makes of it, how to lay it out, and how to submit it."""
