"""Execution of a scenario as jobs, in this process, in local workers or on Dask."""
