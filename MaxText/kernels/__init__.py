"""The numerical kernels. Every choice that depends on the device is made here."""
