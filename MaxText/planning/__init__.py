"""Before a job runs: compiles it, prices the program, chooses its kernels and finds a layout that fits."""
