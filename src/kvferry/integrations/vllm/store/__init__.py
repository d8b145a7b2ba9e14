"""The store in the connector: lookups and saves in vLLM's scheduler process, jobs in each rank."""
