"""The run-time configuration: tenants and drains that are set through the API, and the stores that keep them."""
