"""The transport whose bytes NIXL carries through UCX, over RDMA where there is any."""
