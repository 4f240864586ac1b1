"""`jaxrl bench`: standard workloads, timed on whatever device is present."""
