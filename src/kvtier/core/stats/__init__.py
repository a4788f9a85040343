"""What the cache tells operators and routers about itself."""
