"""The entropy dual, its solvers and its derivatives. Failure here is a status, never an exception."""
