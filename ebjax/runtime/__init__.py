"""Running JAX functions: compiling and keeping them, and mapping them over cores, devices and clusters."""
